"""The expected answer of a held-out set never reaches the prompt unasked."""

import pytest

from halfbyte import LLM, RequestError, Sampling
from tests.support.protocols import ANSWER, MESSAGES
from tests.support.text import assistant

BEGUN = [*MESSAGES, assistant("The capital of")]
REST = ANSWER.removeprefix("The capital of")


def texts(ran):
    return [record.get("generated_text") or record["error"]["message"] for record in ran.records]


@pytest.mark.parametrize(("flag", "expected"), [("replace", ANSWER), ("continue", REST)])
def test_a_flag_says_what_becomes_of_a_final_answer(batch, trained_checkpoint, flag, expected):
    lines = [{"messages": BEGUN}, {"messages": BEGUN, "top_k": 1}, {"prompt": BEGUN}]
    ran = batch([*lines, {"messages": MESSAGES}], trained_checkpoint, "--final-answer", flag)
    assert texts(ran) == [expected] * 3 + [ANSWER]
    assert ran.records[0]["messages"] == BEGUN


def test_without_it_only_lines_that_say_so_themselves_are_answered(batch, trained_checkpoint):
    gold = [assistant("Rome.")]
    lines = [
        {"messages": [*MESSAGES, *gold]},
        {"messages": BEGUN, "continue_final_message": True},
        {"prompt": MESSAGES, "completion": gold},
        {"prompt": BEGUN, "completion": gold},  # TRL continues such a prompt
        {"prompt": MESSAGES[-1]["content"], "messages": MESSAGES},
    ]
    ran = batch(lines, trained_checkpoint)
    refused, *answered = texts(ran)
    assert (ran.status, answered) == (3, [REST, ANSWER, REST, ANSWER])
    assert "--final-answer replace" in refused
    assert ran.records[2]["completion"] == gold


def test_special_tokens_can_be_shown(batch, tiny_checkpoint):
    forced = {"logit_bias": {1: 100}, "max_tokens": 2}
    lines = [{"prompt": "a", **forced}, {"prompt": "a", "skip_special_tokens": True, **forced}]
    ran = batch(lines, tiny_checkpoint, "--no-skip-special-tokens")
    assert [record["generated_text"] for record in ran.records] == ["<s><s>", ""]
    with LLM(tiny_checkpoint, threads=1) as llm:
        (shown,) = llm.generate("a", Sampling(**forced, skip_special_tokens=False))
    assert shown.text == llm.detokenize(shown.token_ids) == "<s><s>"
    assert llm.detokenize(llm.tokenize("a é"), skip_special_tokens=True) == "a é"
    with pytest.raises(RequestError, match="no token 512"):
        llm.detokenize([512])
