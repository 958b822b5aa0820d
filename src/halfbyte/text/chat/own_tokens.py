"""Tells the special tokens that a fine-tune added for its data from those that structure a chat."""

import re
from collections.abc import Collection

from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tools.syntax import TOOL_TAGS

# A merged fine-tune does not say which tokens its base had, so the publishers' are known by name.
_PUBLISHED = re.compile(
    r"(start_of_|end_of_|begin_of_|startof|endof|start_|end_)?"
    r"(system|user|assistant|developer|human|bot|model|tool|ipython|observation"  # roles
    r"|text|turn|prompt|sentence|role|header_id|im|message|channel|constrain|call|return|inst"
    r"|tools?_(calls?|results?|responses?|outputs?|sep|content)|available_tools|system_prompt|args"
    r"|call_id|python_tag|think|cite|plugin|object_ref|box|quad|vision|image|img|video|audio)"
    r"(_start|_end|_begin|_sep|_pad|_break|_soft_token)?"
    r"|s|bos|eos|eot|eom|pad|unk|mask|start|end|(eot|eom|step)_id|finetune_right_pad_id"
    r"|fim_\w+|tts_\w+|repo_name|file_sep"
    r"|(reserved|reserved_special_token|placeholder|unused|dummy|control|special|extra)_?\d+"
)


def fine_tunes_own(tokenizer: Tokenizer, written: str, reserved: Collection[str]) -> set[str]:
    """Returns the control tokens that messages may hold. `written` is what the template writes."""
    return {
        text
        for text, token in tokenizer.controls.items()
        if token >= tokenizer.first_appended
        if not (text in written or text in reserved or text in TOOL_TAGS)
        if not _PUBLISHED.fullmatch("_".join(re.findall(r"[a-z0-9]+", text.lower())))
    }
