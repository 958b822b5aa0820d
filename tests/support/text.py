"""Tokenizer files and hard text for the tests of `halfbyte.text`."""

import json
import os
import shutil
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.chat.format import ChatOptions
from halfbyte.text.codec import read_codec
from tests.support.corpus import case

MISTRAL_DATA = Path(find_spec("mistral_common").origin).parent / "data"
MISTRAL_V1 = MISTRAL_DATA / "tokenizer.model.v1"
MISTRAL_V3 = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"
MISTRAL_V7 = MISTRAL_DATA / "mistral_instruct_tokenizer_241114.model.v7"
TEKKEN = MISTRAL_DATA / "tekken_240718.json"
TEMPLATES = Path(__file__).parents[1] / "data" / "templates"

HARD_TEXTS = [
    "",
    " ",
    "Hello, world",
    "  two leading spaces,   three inside and one after ",
    "\n\n\ttabs\r\nand \n \n lines\n",
    "我想在apple工作1314151天～ こんにちは 안녕하세요",
    "🦙.cpp 🚀 (normal) 😶‍🌫️ 👨‍👩‍👧 🇫🇷",
    "def f(x):\n        return {'a': x[0]**2}  # <tag> </tag>",
    "3 33 333 3333 31415926535897932384626 1,000.50",
    "eBay NaOH I'VE he's we'Ll McDonald",
    "Cửa Việt нещо на Български កាន់តែពិសេស e\u0301 \u00a0\u2028",
    "nul \0 and \x7f \ufdd0",
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

QWEN_TAGS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<tool_response>", "</tool_response>"),
)

TEMPLATE_FOLDERS = [TEMPLATES, *map(Path, filter(None, [os.environ.get("HALFBYTE_TEMPLATES")]))]
TEMPLATE_FILES = [file for folder in TEMPLATE_FOLDERS for file in sorted(folder.glob("*.jinja"))]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "東京"]}, "hourly": {"type": "boolean"}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time", "description": "", "parameters": {}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def tool_round(call_id):
    """An assistant's call, and its result."""
    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sunny"},
    ]


def codec_in(folder, chat_template=None, **ids):
    files = {path.name: path for path in Path(folder).iterdir()}
    return read_codec(TokenizerSource(files), chat_template, **ids)


@cache
def codec_of(path):
    """From one tokenizer file."""
    return read_codec(TokenizerSource({path.name: path}))


@cache
def mistral_reference(path):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(path)


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def small_codec(template, tags=(), special=False, reasoning_parser=None, template_kwargs=()):
    """The small trained model's tokenizer, with more tokens and another template."""
    with tempfile.TemporaryDirectory() as name:
        add_tokens(folder := copy_tokenizer(Path(name)), *tags, special=special)
        options = ChatOptions(reasoning_parser, dict(template_kwargs))
        return codec_in(folder, template, options=options)


def by_transformers(template, messages, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    ends = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    return render_jinja_template([messages], chat_template=template, **ends | variables)[0][0]


def chat_ids(codec, messages, **options):
    return codec.chat.encode(Conversation(messages, **options)).token_ids


def chat_text(codec, messages, **options):
    return codec.tokenizer.decode(chat_ids(codec, messages, **options), skip_special_tokens=False)


def sentence_piece_metadata(path):
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(str(path))
    ids = range(model.get_piece_size())
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    return {
        "model": "llama",
        "tokens": [model.id_to_piece(token) for token in ids],
        "scores": [model.get_score(token) for token in ids],
        "token_type": [next((k for k, test in kinds.items() if test(token)), 1) for token in ids],
    }


@cache
def smollm_folder():
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt"]))


def copy_tokenizer(folder, source=None, only=None):
    """Writable copies of a model's tokenizer files; by default the small trained model's."""
    source = source or case("base-bf16").folder
    usual = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    for name in only or usual:
        shutil.copyfile(source / name, folder / name)
    return folder


def edit_json(path, **changes):
    document = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(document | changes))


def add_tokens(folder, *texts, special=True, normalized=False):
    import tokenizers

    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.add_tokens(
        [tokenizers.AddedToken(text, special=special, normalized=normalized) for text in texts]
    )
    pipeline.save(str(folder / "tokenizer.json"))


@cache
def _tekken_start():
    document = json.loads(TEKKEN.read_bytes())
    return document["config"], document["vocab"][:4000]


def write_tekken(folder, version):
    """The first tokens of the real Tekken, as a file of any version."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    config, vocabulary = _tekken_start()
    names = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]"] * (version >= 11) + ["[THINK]", "[/THINK]"] * (version >= 13)
    names += ["[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"] * (version >= 15)
    sizes = {"default_vocab_size": 3100, "default_num_special_tokens": 100}
    edit_json(
        folder / "tekken.json",
        config=config | sizes | {"version": f"v{version}"},
        vocab=vocabulary,
        special_tokens=[
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
    )
    return folder / "tekken.json"
