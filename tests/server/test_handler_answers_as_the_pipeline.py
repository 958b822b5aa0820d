"""`EndpointHandler` against transformers' own pipeline."""

import pytest

from halfbyte import EndpointHandler, Sampling
from tests.models.reference import reference_model
from tests.support import corpus
from tests.support.protocols import MESSAGES, PROMPT
from tests.support.text import assistant, edit_json

BEGUN = [*MESSAGES, assistant("The capital of")]
ODD = "The river of the"  # nothing that the model knows by heart, so that beams differ
BEAMS = {"num_beams": 3, "num_return_sequences": 3}
CASES = [
    (BEGUN, {}),
    (BEGUN, {"return_full_text": False}),
    (MESSAGES, {"return_text": True, "clean_up_tokenization_spaces": True, "truncation": True}),
    (MESSAGES, {"skip_special_tokens": False, "max_new_tokens": 30}),
    (ODD, {"add_special_tokens": False}),
    (PROMPT, {"truncation": True, "max_length": 6}),
    ("The capital of France is Paris. The capital of", {"no_repeat_ngram_size": 2}),
    (ODD, {"prefix": "In France: ", "padding": False}),
    (MESSAGES, {"min_length": 70, "max_new_tokens": 60}),
    (ODD, BEAMS),
    (MESSAGES, {"num_beams": 2, "skip_special_tokens": False, "max_new_tokens": 30}),
    (ODD, BEAMS | {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}),
    *(
        pytest.param(prompt, BEAMS | {"max_new_tokens": 30} | more, marks=pytest.mark.slow)
        for prompt in (PROMPT, "[INST] Why? [/INST]")
        for more in (
            {},
            {"early_stopping": True},
            {"early_stopping": "never"},
            {"length_penalty": 0},
        )
    ),
]


def both_for(folder):
    from transformers import AutoTokenizer, pipeline

    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = pipeline("text-generation", reference_model(folder), tokenizer=tokenizer, device="cpu")
    return EndpointHandler(folder, precision="exact", threads=1), theirs


@pytest.fixture(scope="module")
def both():
    return both_for(corpus.case("base-bf16").path)


def check_same(both, inputs, parameters):
    ours, theirs = both
    parameters = {"do_sample": False, "max_new_tokens": 8} | parameters

    def words(value):
        """The pipeline decodes the new tokens alone, which drops SentencePiece's first space."""
        return [str(each).replace(" ", "") for each in value]

    found = ours({"inputs": inputs, "parameters": parameters})
    assert words(found) == words(theirs(inputs, **parameters))


@pytest.mark.parametrize(("inputs", "parameters"), CASES)
def test_the_reply_is_the_pipelines(both, inputs, parameters):
    check_same(both, inputs, parameters)


@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_token_ids_act_as_in_the_pipeline(both, name):
    ids = both[0].llm.generate(ODD, Sampling(temperature=0, max_tokens=2))[0].token_ids
    check_same(both, ODD, {name: [list(ids)] if name == "bad_words_ids" else list(ids)})


def test_a_hole_keeps_the_end_of_a_long_input(both, monkeypatch):
    monkeypatch.setattr(both[1].tokenizer, "model_max_length", 512)
    check_same(both, "word " * 900 + PROMPT, {"handle_long_generation": "hole"})


def test_a_template_gets_its_variables(copy_case):
    folder = copy_case("base-bf16").path
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ messages[0].content }}{{ hint }}"
    )
    check_same(both_for(folder), MESSAGES, {"tokenizer_encode_kwargs": {"hint": " The river of"}})


def test_a_final_answer_may_be_left_closed(both):
    parameters = {"continue_final_message": False, "max_new_tokens": 2}
    (reply,) = both[0]({"inputs": BEGUN, "parameters": parameters})
    assert reply["generated_text"][:-1] == BEGUN


def test_truncation_leaves_room_for_the_answer(both):
    (reply,) = both[0]({"inputs": "word " * 900, "parameters": {"truncation": True}})
    assert reply["generated_text"].startswith("word " * 900)


def test_truncation_takes_the_tokenizers_side(copy_case):
    folder = copy_case("base-bf16").path
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    check_same(both_for(folder), PROMPT, {"truncation": True, "max_length": 9})
