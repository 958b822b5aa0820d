"""Python can ask what the server's clients can."""

import json
from dataclasses import replace
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from halfbyte import LLM, RequestError, Sampling
from tests.support.protocols import MESSAGES, TOOLS

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SEEDED = Sampling(seed=7, max_tokens=8, ignore_eos=True, prompt_logprobs=0)


def test_a_call_can_be_answered_in_the_next_turn(llm):
    script = Sampling(choice=['{"name": "get_time", "arguments": {"city": "東京"}}'])
    answer = llm.chat(MESSAGES, script, tools=TOOLS)
    (call,) = answer.tool_calls
    assert (answer.finish_reason, answer.content) == ("tool_calls", "")
    assert call["function"] == {"name": "get_time", "arguments": '{"city": "東京"}'}
    assert answer.prompt_tokens == len(llm.tokenize(MESSAGES, tools=TOOLS))
    turns = [
        {"role": "assistant", "tool_calls": answer.tool_calls},
        {"role": "tool", "tool_call_id": call["id"], "content": "noon"},
    ]
    prompt = llm.detokenize(llm.tokenize([*MESSAGES, *turns], tools=TOOLS))
    assert prompt.index("東京") < prompt.index("noon")
    assert llm.chat(MESSAGES, script, tools=TOOLS, tool_choice="none").tool_calls == []


def test_the_last_message_can_be_continued(trained):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    assert trained.chat(begun, continue_final_message=True).text == " is Paris."


def test_the_template_gets_its_variables_and_may_leave_the_last_turn_closed(tiny_checkpoint):
    template = (
        "{{ mood }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
        "{% if add_generation_prompt %}open{% endif %}"
    )
    llm = LLM(tiny_checkpoint, threads=1, chat_template=template)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]

    def prompt(**options):
        ids = llm.tokenize(chat, **options)
        assert len(llm.logits(chat, **options)) == len(ids)
        return llm.detokenize(ids, skip_special_tokens=True)

    assert prompt(chat_template_kwargs={"mood": "glad"}) == "glad[a][b]open"
    assert prompt(add_generation_prompt=False) == "[a][b]"


def test_n_gives_each_prompt_several_draws_in_a_row(llm):
    draws = [llm.generate(p, replace(SEEDED, seed=seed))[0] for p in "ab" for seed in (7, 8)]
    assert llm.generate(["a", "b"], SEEDED, n=2) == draws
    assert llm.chat("a", SEEDED, n=1) == [llm.chat("a", SEEDED)]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("a", {"tools": TOOLS}, RequestError, "tools applies to messages"),
        ("a", {"n": 0}, RequestError, "n must be"),
        (QUESTION, {"continue_final_message": "no"}, RequestError, "True or False"),
        (QUESTION, {"temperature": 0}, TypeError, r"Sampling\(temperature="),
    ],
)
def test_an_option_that_cannot_be_obeyed_is_named(llm, prompt, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate([prompt], **options)


def test_a_pydantic_class_allows_only_its_fields(llm):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]
        properties: bool

    class Home(BaseModel):
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]

    wants_more = {llm.tokenize("a,")[-1]: 100}
    sampling = Sampling(json_schema=Home, logit_bias=wants_more, seed=0, max_tokens=400)
    for answer in llm.generate("a", sampling, n=3):
        assert Home.model_validate_json(answer.text).model_dump() == json.loads(answer.text)


def test_a_progress_bar_is_shown_only_if_asked_for(llm, capsys):
    llm.generate(["a", "b"], SEEDED)
    assert tuple(capsys.readouterr()) == ("", "")
    llm.generate(["a", "b"], SEEDED, n=2, progress=True)
    assert "4/4 answers" in capsys.readouterr().err
