"""Mistral's own tokenizer file beside a GGUF file is used, if it is that model's."""

import base64
import json
import shutil

import pytest
from gguf.vocab import bytes_to_unicode
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.text.codec import read_codec
from tests.support.corpus import case
from tests.support.matrix import exhaustive
from tests.support.text import (
    CHATML,
    MISTRAL_V3,
    WEATHER,
    chat_ids,
    sentence_piece_metadata,
    system,
    tool_round,
    user,
    write_tekken,
)


def tekken_metadata(path):
    """With the names of an older version's control tokens, as a borrowed tokenizer.json gives."""
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    controls += [f"<SPECIAL_{token}>" for token in range(5, 100)]
    letters, entries = bytes_to_unicode(), json.loads(path.read_bytes())["vocab"][:3000]
    pieces = ["".join(map(letters.get, base64.b64decode(e["token_bytes"]))) for e in entries]
    fields = {"tokens": controls + pieces, "token_type": [3] * 100 + [1] * 3000, "merges": []}
    return fields | {"model": "gpt2", "pre": "tekken"}


def codec_beside(path, fields, template="[INST]{{ messages[-1].content }}[/INST]"):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata["tokenizer.chat_template"] = template
    return read_codec(TokenizerSource({}, gguf=metadata, beside_gguf={path.name: path}))


@pytest.mark.parametrize("kind", ["tekken", exhaustive("sentencepiece")])
def test_ids_equal_those_of_mistral_common(kind, tmp_path):
    path = write_tekken(tmp_path, 11) if kind == "tekken" else MISTRAL_V3
    fields = tekken_metadata(path) if kind == "tekken" else sentence_piece_metadata(path)
    messages = [system("Be brief."), user("Weather?"), *tool_round("abcDEF123")]
    request = ChatCompletionRequest.from_openai(messages, tools=[WEATHER])
    expected = MistralTokenizer.from_file(path).encode_chat_completion(request).tokens
    assert chat_ids(codec_beside(path, fields), messages, tools=[WEATHER]) == expected


@pytest.mark.parametrize("fault", ["other token", "added token", "damaged"])
def test_a_file_that_does_not_fit_is_ignored_aloud(tmp_path, caplog, fault):
    path = write_tekken(tmp_path, 11)
    fields = tekken_metadata(path)
    if fault == "other token":
        fields["tokens"][-1] = "halfbyte"
    elif fault == "added token":
        fields["tokens"].append("<|extra|>")
        fields["token_type"].append(3)
    else:
        path.write_text("{")
    assert "GGUF" in codec_beside(path, fields).chat.description
    assert "tekken.json" in caplog.text


def test_a_fine_tune_keeps_its_own_template_and_tokens(tmp_path):
    path = write_tekken(tmp_path, 11)
    fields = tekken_metadata(path)
    fields["tokens"][20:22] = "<|im_start|>", "<|im_end|>"
    assert chat_ids(codec_beside(path, fields, CHATML), [user("a")])[:2] == [1, 20]


@pytest.mark.parametrize(("other", "found"), [("a-Q8_0.gguf", ["tekken.json"]), ("b.gguf", [])])
def test_the_file_is_looked_for_only_among_one_models_files(tmp_path, other, found):
    model = shutil.copyfile(case("gguf-q4-k-m").path, tmp_path / "a-Q4_K_M.gguf")
    for name in (other, "mmproj-c.gguf", "tekken.json", "tokenizer.json"):
        (tmp_path / name).touch()
    source = plan_checkpoint(model).tokenizer
    assert (list(source.beside_gguf), source.files) == (found, {})
