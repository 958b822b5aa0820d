import pytest

from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.text.codec import load_codec
from tests.support.corpus import case, cases, name_of
from tests.support.text import assistant, chat_ids, edit_json, user

PROMPT = (
    "Quiet foxes, 7 of them. The old lighthouse stood on a rock at the end of the bay. "
    "Every evening the keeper climbed ninety steps"
)


def codec_for(checkpoint):
    return load_codec(plan_checkpoint(checkpoint.path))


# Only the corpus's second set names architectures, and its cases have prompts of their own.
WITH_THAT_PROMPT = [c for c in cases() if c.family != "mistral3" and "architecture" not in c.entry]


@pytest.mark.parametrize("checkpoint", WITH_THAT_PROMPT, ids=name_of)
def test_every_writers_tokenizer_gives_the_expected_ids(checkpoint):
    codec = codec_for(checkpoint)
    assert codec.tokenizer.encode(PROMPT)[:48] == checkpoint.expected["input_ids"].tolist()
    assert codec.stop_ids == {2}


def test_a_gguf_file_chats_like_the_model_it_was_made_from():
    messages = [user("What is the capital of France?"), assistant("Paris."), user("Why?")]
    source, converted = codec_for(case("base-bf16")), codec_for(case("gguf-q4-k-m"))
    assert chat_ids(converted, messages) == chat_ids(source, messages)


def test_a_multimodal_mistral_with_only_tekken_serves_text():
    codec = codec_for(case("mistral3-vision-w4a16"))
    ids = chat_ids(codec, [user("Hi")])
    assert codec.tokenizer.decode(ids, skip_special_tokens=False) == "<s>[INST]Hi[/INST]"


def test_end_tokens_that_only_the_generation_config_lists_stop_generation(copy_case):
    checkpoint = copy_case("base-bf16")
    edit_json(checkpoint.folder / "generation_config.json", eos_token_id=[2, 7])
    assert codec_for(checkpoint).stop_ids == {2, 7}


def test_a_token_past_the_last_row_is_reported_at_load(copy_case, caplog):
    checkpoint = copy_case("base-bf16")
    edit_json(checkpoint.folder / "added_tokens.json", **{"<pad>": 512})
    codec_for(checkpoint)
    assert "512 embedding rows" in caplog.text
    assert "'<pad>'" in caplog.text
