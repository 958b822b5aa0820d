"""Each key of generation_config.json does what transformers does with it, or is refused by name."""

import json
import shutil

import pytest

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.api.openai.replies import CompletionTranslator
from halfbyte.api.protocol import ServedModel
from halfbyte.api.tgi import GenerateTranslator
from halfbyte.llm import request_path
from halfbyte.options import Limits
from tests.support.corpus import case
from tests.support.protocols import ANSWER, EOS, MESSAGES, PROMPT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    copy = tmp_path_factory.mktemp("generation") / "model"
    return shutil.copytree(case("base-bf16").folder, copy, copy_function=shutil.copyfile)


def load(folder, saved, **options):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | saved))
    return LLM(folder, threads=1, precision="exact", **options)


@pytest.fixture(scope="module")
def usual(folder):
    """The ids of the prompt, and of its answer under no settings."""
    with load(folder, {}) as llm:
        return llm.tokenize(PROMPT), llm.generate(PROMPT)[0].token_ids


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(case("base-bf16").folder, dtype=torch.float32)

    def generate(ids, settings):
        output = model.generate(torch.tensor([ids]), do_sample=False, **settings)
        return output[0, len(ids) :].tolist()

    return generate


CHANGES = {
    "suppress_tokens": lambda prompt, answer: [answer[1], 10**6],
    "begin_suppress_tokens": lambda prompt, answer: [answer[0], answer[3]],
    "bad_words_ids": lambda prompt, answer: [[prompt[-1], answer[0]], answer[2:4], [EOS]],
    "no_repeat_ngram_size": lambda prompt, answer: 2,
    "min_new_tokens": lambda prompt, answer: len(answer) + 2,
    "min_length": lambda prompt, answer: len(prompt + answer) + 2,
    "max_length": lambda prompt, answer: len(prompt) + 3,
}


@pytest.mark.parametrize("key", CHANGES)
def test_a_key_gives_the_tokens_that_transformers_gives(folder, usual, reference, key):
    saved = {key: CHANGES[key](*usual)} | ({} if key == "max_length" else {"max_new_tokens": 16})
    with load(folder, saved) as llm:
        found = llm.generate(PROMPT)[0].token_ids
    assert found == reference(usual[0], saved) != usual[1]


def test_stop_strings_hold_beside_a_request_s_own(folder):
    with load(folder, {"stop_strings": "France"}) as llm:
        assert llm.chat(MESSAGES, Sampling(stop="Paris")).text == "The capital of "
        assert llm.chat(MESSAGES, Sampling(stop="of")).text == "The capital "
        assert "France" in llm.chat(MESSAGES, Sampling(ignore_eos=True, max_tokens=9)).text


@pytest.mark.parametrize(
    ("key", "value", "off"),
    [("presence_penalty", -2, 0), ("frequency_penalty", -2, 0), ("typical_p", 0.2, 1)],
)
def test_a_default_acts_as_the_request_s_field_does(folder, key, value, off):
    def text(llm, **settings):
        sampling = Sampling(temperature=2, seed=1, max_tokens=40, ignore_eos=True, **settings)
        return llm.generate("qzj", sampling)[0].text

    with load(folder, {}) as plain, load(folder, {key: value}) as llm:
        assert text(llm) == text(plain, **{key: value}) != text(llm, **{key: off})


def test_each_protocol_takes_the_defaults_that_it_should(folder):
    def ids(translator, body):
        generation = translator(ServedModel(frontend, Limits(), ("a",), "a"), body).prepare()
        local.complete([generation])
        return generation.choices[0].output.tokens

    with load(folder, {"max_new_tokens": 3}) as llm:
        frontend, local = request_path(llm)
        greedy = {"prompt": PROMPT, "temperature": 0}
        assert len(ids(CompletionTranslator, greedy)) == 3
        assert len(ids(CompletionTranslator, greedy | {"max_tokens": 5})) == 5
    with load(folder, {"stop_strings": ["France"], "suppress_tokens": [EOS]}) as llm:
        frontend, local = request_path(llm)
        assert ids(GenerateTranslator, {"inputs": PROMPT, "parameters": {}})[-1].id == EOS


def test_special_tokens_can_be_shown_by_default(folder):
    with load(folder, {"skip_special_tokens": False}) as llm:
        assert "</s>" in llm.chat(MESSAGES, Sampling(ignore_eos=True, max_tokens=16)).text


def test_what_writers_leave_in_the_file_changes_nothing(folder):
    saved = {"max_length": 20, "num_beams": 1, "length_penalty": 2.0, "use_cache": False}
    saved |= {"output_scores": True, "chat_format": "chatml", "top_k": 50.0, "min_length": 0}
    with load(folder, saved) as llm:
        assert llm.chat(MESSAGES).text == ANSWER


@pytest.mark.parametrize(
    "saved",
    [{"num_beams": 4}, {"penalty_alpha": 0.6}, {"temperature": "hot"}, {"suppress_tokens": 5}],
    ids=str,
)
def test_a_key_that_cannot_be_obeyed_is_refused_with_a_remedy_that_works(folder, saved):
    with pytest.raises(CheckpointError, match=next(iter(saved))) as refusal:
        load(folder, saved)
    remedy = json.loads(str(refusal.value).split("'")[-2])
    for options in ({"override_generation_config": remedy}, {"generation_config": "none"}):
        with load(folder, saved, **options) as llm:
            assert llm.chat(MESSAGES).text == ANSWER


def test_overrides_outrank_the_file_under_any_of_their_names(folder, usual):
    overrides = {"max_tokens": 30, "temperature": 50, "min_tokens": 30}
    overrides |= {"top_k": "0", "do_sample": "True", "suppress_tokens": ["9"], "num_beams": "1"}
    with load(folder, {"do_sample": False}, override_generation_config=overrides) as llm:
        first, second = llm.generate([PROMPT, PROMPT])
    assert len(first.token_ids) == 30
    assert first.token_ids != second.token_ids
    with load(folder, {}, override_generation_config={"eos_token_id": usual[1][2]}) as llm:
        assert llm.generate(PROMPT)[0].token_ids == usual[1][:3]
    with load(
        folder, {"eos_token_id": usual[1][2]}, override_generation_config={"eos_token_id": 9}
    ) as llm:
        assert llm.generate(PROMPT)[0].token_ids == usual[1][:3]


@pytest.mark.parametrize("overrides", [{"num_beams": 4}, {"temprature": 1}, {"top_p": 2}], ids=str)
def test_a_bad_override_is_named(folder, overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        load(folder, {}, override_generation_config=overrides)
