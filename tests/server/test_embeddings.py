"""/v1/embeddings gives OpenAI's client what `llm.embed` gives."""

import json

import numpy as np
import openai
import pytest

from halfbyte import LLM
from tests.support.batch import run_forked
from tests.support.embedders import write_embedder
from tests.support.server import error_in, start_server

pytestmark = pytest.mark.slow

TEXTS = ["Hello", "The quick brown fox"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def llm(embedder):
    return LLM(embedder, threads=1)


@pytest.fixture(scope="module")
def server(embedder):
    with start_server(embedder, "--served-model-name", "tiny", "--max-model-len", 64) as server:
        yield server


def vectors_in(reply):
    return np.float32([item["embedding"] for item in reply["data"]])


def test_every_form_of_input_and_output(server, llm):
    ids = [[*llm.tokenize(text), 2] for text in TEXTS]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def create(**body):  # the client asks for base64 unless it is told otherwise
            return client.embeddings.create(model="tiny", **body).model_dump()

        reply = create(input=TEXTS)
        assert np.array_equal(vectors_in(reply), llm.embed(TEXTS))
        assert reply["usage"] == dict.fromkeys(reply["usage"], sum(map(len, ids)))
        assert reply == create(input=ids, encoding_format="float", user="someone")
        assert create(input=ids[0]) == create(input=TEXTS[0])
        short = create(input=TEXTS, dimensions=5)
        assert np.array_equal(vectors_in(short), llm.embed(TEXTS, dimensions=5))
        cut = create(input="Hello " * 99, extra_body={"truncate_prompt_tokens": len(ids[0])})
        assert cut == create(input="Hello")
    assert "/v1/embeddings" in server.log
    assert server.metric("vllm:prompt_tokens_total") > sum(map(len, ids))


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "input is required"),
        ({"input": []}, 400, "input is an empty list"),
        ({"input": [[]]}, 400, "empty"),
        ({"input": ["a", 1]}, 400, "input should be a string"),
        ({"input": [-1]}, 400, "-1"),
        ({"input": "a " * 99}, 400, "maximum context length is 64"),
        ({"input": "a", "dimensions": 0}, 400, "dimensions must be from 1 to 128"),
        ({"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ({"input": "a", "normalize": False}, 400, "normalize is not supported"),
        ({"input": "a", "model": "other"}, 404, "'tiny'"),
    ],
)
def test_bad_requests_are_refused_by_name(server, body, status, words):
    reply = server.post("/v1/embeddings", body)
    assert (reply.status, words in error_in(reply)) == (status, True), reply.text


def test_a_model_with_no_head_says_that_it_only_embeds(server):
    assert "only embeds" in error_in(server.post("/v1/completions", {"prompt": "a"}))


def test_a_batch_file_embeds_too(embedder, llm, tmp_path):
    source, output = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}}
    source.write_text(json.dumps(line))
    assert run_forked(embedder, "--src", source, "--output", output) == 0
    reply = json.loads(output.read_text())["response"]["body"]
    assert np.array_equal(vectors_in(reply), llm.embed(TEXTS))
