"""The real templates of families whose calls are not plain JSON, on the small tokenizer."""

from tests.support.text import QWEN_TAGS, real_template, small_codec

_CHATML = ("<|im_start|>", "<|im_end|>", *QWEN_TAGS)
_GEMMA = [tag for n in ("turn", "channel", "tool", "tool_call") for tag in (f"<|{n}>", f"<{n}|>")]
_HARMONY = ("start", "end", "message", "channel", "constrain", "call", "return")
TAGS = {
    "Qwen3.5-4B": _CHATML,
    "Qwen3-Coder": _CHATML,
    "gemma-4-31B-it": (*_GEMMA, "<|tool_response>", "<tool_response|>", '<|"|>', "<|think|>"),
    "gpt-oss-120b": tuple(f"<|{name}|>" for name in _HARMONY),
}
QWEN, CODER, GEMMA, OSS = TAGS


def family_codec(name, special=None, **options):
    """Markers are special tokens, as in the family's tokenizer.json, unless `special` says."""
    special = name in (GEMMA, OSS) if special is None else special
    return small_codec(real_template(name), TAGS[name], special, **options)


def tool(name="f", strict=False, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "A tool", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}
