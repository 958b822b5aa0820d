"""A model for agents' protocols, and their translators without a server."""

from halfbyte.api.protocol import ServedModel
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.frontend.frontend import Frontend
from halfbyte.options import Limits
from tests.support.protocols import SCHEMA
from tests.support.text import add_tokens, edit_json, real_template
from tests.support.tiny import write_tiny

KEY, OTHER_KEY = {"x-api-key": "sesame"}, {"Authorization": "Bearer other"}
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
CONTEXT = 4096
WEATHER = {"name": "get_weather", "description": "Says the weather", "parameters": SCHEMA}
ARGUMENTS = '{"city": "東京", "metric": true}'
THOUGHT = "<think>\nmaybe rain\n</think>\n\n"


def write_agent_model(folder):
    """Random weights with Qwen3's template and Qwen's tokens for infill."""
    write_tiny(folder, vocab_size=544, max_position_embeddings=CONTEXT)
    add_tokens(folder, *FIM, special=False)
    edit_json(folder / "tokenizer_config.json", chat_template=real_template("Qwen3-0.6B"))
    return folder


def call(name="get_weather", arguments=ARGUMENTS):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def says(text):
    """The fields that make the model write `text`, which must spell any thought and calls."""
    return {"choice": [text], "reasoning_effort": None if "<think>" in text else "none"}


def served(codec):
    frontend = Frontend(codec, GenerationDefaults(), codec.tokenizer.size, 100_000)
    return ServedModel(frontend, Limits(), ("tiny",), "tiny")


def prompt_ids(translator, model, body):
    return translator(model, body).prepare().choices[0].prompt_ids
