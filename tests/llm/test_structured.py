"""A model with random weights has only the grammar to keep it right."""

import json
import multiprocessing
import re

import jsonschema
import pytest

from halfbyte import RequestError, Sampling

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
EOS, BYTE_B = 2, 3 + ord("b")
QUESTION = [{"role": "user", "content": "Say something."}]


def answers(llm, prompt=QUESTION, **fields):
    results = llm.generate([prompt] * 8, [Sampling(seed=seed, **fields) for seed in range(8)])
    assert {result.finish_reason for result in results} == {"stop"}
    return [result.text for result in results]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_json_schema(llm, schema):
    for text in answers(llm, json_schema=schema):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("prompt", [QUESTION, "Say:", [1]], ids=["chat", "text", "only BOS"])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(ab|日本)"}, "[0-9]{3}-(ab|日本)"),
        ({"regex": " [a-z]{2}"}, " [a-z]{2}"),
        ({"choice": ['a "b"', "c\\d\n", "🙂", "x|y"]}, r'a "b"|c\\d\n|🙂|x\|y'),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
        ({"grammar": 'root ::= "n=" [0-9] [0-9]?'}, "n=[0-9]{1,2}"),
        ({"regex": "[ab]{2}", "min_tokens": 10}, "[ab]{2}"),
        ({"regex": "[ab]{3}", "allowed_token_ids": [EOS, BYTE_B]}, "bbb"),
    ],
    ids=["regex", "leading space", "choice", "lark", "gbnf", "min_tokens", "allowed ids"],
)
def test_the_text_matches(llm, prompt, fields, pattern):
    for text in answers(llm, prompt, **fields):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(a"},
        {"regex": r"(a)\1"},
        {"grammar": "start: missing"},
        {"grammar": "root ::= ("},
        {"json_schema": {"type": "nonsense"}},
        {"grammar": "start: start"},
        {"json_schema": {"$ref": "#/$defs/absent"}},
        {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_before_any_work(llm, fields):
    with pytest.raises(RequestError, match=f"{next(iter(fields))} cannot be enforced"):
        llm.stream("a", Sampling(**fields))


def test_a_schema_that_no_finite_value_fits_is_refused(llm):
    schema = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    with pytest.raises(RequestError, match="refers to itself"):
        llm.stream("a", Sampling(json_schema=schema))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_grammars_too(llm):
    answers(llm, choice=["a"])
    child = multiprocessing.get_context("fork").Process(target=lambda: answers(llm, choice=["b"]))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_thousands_of_chained_references_do_not_crash_the_process(llm):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(5000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d5000": {"const": 7}}}
    assert json.loads(llm.chat(QUESTION, Sampling(json_schema=schema)).text) == 7


@pytest.mark.exhaustive
def test_a_schema_that_would_take_minutes_to_compile_is_refused(llm):
    schema = {"allOf": [{"type": "string", "pattern": f".*{i}.*x"} for i in range(300)]}
    with pytest.raises(RequestError, match="too complex"):
        llm.stream("a", Sampling(json_schema=schema))


def test_a_grammar_that_only_the_tokenizer_rules_out_fails_alone(llm):
    plain = Sampling(max_tokens=30, ignore_eos=True)
    other = llm.stream("a", plain)
    first = next(other)
    with pytest.raises(RequestError, match="no_such_token"):
        llm.generate("a", Sampling(grammar="start: <no_such_token>"))
    assert first + "".join(other) == llm.generate("a", plain)[0].text
