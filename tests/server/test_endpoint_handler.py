"""`EndpointHandler`, loaded and called as Inference Endpoints does it."""

import json
import runpy

import pytest

from halfbyte import EndpointHandler, RequestError
from tests.support.protocols import ANSWER, MESSAGES, PROMPT, SCHEMA, fits_schema
from tests.support.tiny import write_tiny

GREEDY = {"do_sample": False}
CONTINUED = [{"generated_text": f"{PROMPT} {ANSWER}"}]
ANSWERED = [{"generated_text": [*MESSAGES, {"role": "assistant", "content": ANSWER}]}]


@pytest.fixture(scope="module")
def handler(trained_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("repository") / "handler.py"
    path.write_text("from halfbyte import EndpointHandler\n")
    handler = runpy.run_path(str(path))["EndpointHandler"](str(trained_checkpoint), threads=1)
    with handler.llm:
        yield handler


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (PROMPT, CONTINUED),
        ([PROMPT, PROMPT], [CONTINUED, CONTINUED]),
        (MESSAGES, ANSWERED),
        ([MESSAGES], [ANSWERED]),
        ([], []),
    ],
)
def test_replies_have_the_pipeline_s_shapes(handler, inputs, expected):
    for key in ("inputs", "instances"):
        assert json.loads(json.dumps(handler({key: inputs, "parameters": GREEDY}))) == expected


@pytest.mark.parametrize(
    "parameters",
    [
        {"stop": ["France"], "return_full_text": False, "do_sample": False, "temperature": 50},
        {"return_full_text": False, "generate_kwargs": {"stop_strings": "France", **GREEDY}},
        {"stop_sequence": "France", "return_full_text": "false", "top_k": "1"},  # from a query
        {"stop": "France", "return_full_text": False, "top_k": 1, "num_beams": 1, "seed": None},
    ],
)
def test_parameters(handler, parameters):
    reply = handler({"inputs": MESSAGES, "parameters": parameters})
    assert reply == [{"generated_text": "The capital of "}]


def test_max_length_counts_the_input(handler):
    total = len(handler.llm.tokenize(PROMPT)) + 3
    by_total, by_new = (
        handler({"inputs": PROMPT, "parameters": GREEDY | length})
        for length in ({"max_length": total}, {"max_new_tokens": 3})
    )
    assert by_total == by_new != CONTINUED


def test_the_default_length_gives_way_to_the_context(handler):
    assert len(handler.llm.tokenize(prompt := "7" * 500)) > 500
    assert handler({"inputs": prompt})[0]["generated_text"].startswith(prompt)


def test_several_seeded_sequences_differ_and_repeat(handler):
    parameters = {"temperature": 3, "seed": 1, "num_return_sequences": 3, "max_new_tokens": 8}
    reply = handler({"inputs": "qzj", "parameters": parameters})
    assert len({each["generated_text"] for each in reply}) == 3
    assert handler({"inputs": ["qzj"], "parameters": parameters}) == [reply]


def test_do_sample_keeps_the_checkpoint_s_temperature(tmp_path):
    write_tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.1}')
    handler = EndpointHandler(tmp_path, threads=1)
    usual, cold, warm = (
        handler(
            {
                "inputs": "Hi",
                "parameters": {
                    "do_sample": True,
                    "seed": 1,
                    "max_new_tokens": 20,
                    "temperature": t,
                },
            }
        )
        for t in (None, 0.1, 1)
    )
    assert usual == cold != warm


def test_a_grammar(handler):
    parameters = {"grammar": {"type": "json", "value": SCHEMA}, "return_full_text": False}
    assert fits_schema(handler({"inputs": PROMPT, "parameters": parameters})[0]["generated_text"])


@pytest.mark.parametrize(
    ("payload", "named"),
    [
        ({}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": "Hi", "stream": True}, "stream"),
        ({"inputs": "Hi", "parameters": {"num_beams": 4, "do_sample": True}}, "num_beams"),
        ({"inputs": "Hi", "parameters": {"max_new_tokenz": 4}}, "max_new_tokenz"),
        ({"inputs": "Hi", "parameters": {"max_length": 1}}, "max_length"),
        ({"inputs": "Hi", "parameters": {"generate_kwargs": 4}}, "generate_kwargs"),
        ({"inputs": "word " * 400}, "512"),
    ],
)
def test_refusals_name_the_cause(handler, payload, named):
    with pytest.raises(RequestError, match=named):
        handler(payload)
