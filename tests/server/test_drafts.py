"""A prediction is a draft, acceptance is reported, and keys share no drafts."""

import pytest

from tests.support.server import start_server

BODY = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "logprobs": True,
}
ANSWER = "The capital of France is Paris."


def counts(reply):
    details = reply["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.fixture(scope="module")
def server(trained_checkpoint):
    """A new server: one that has measured busy cores may rightly draft nothing."""

    with start_server(trained_checkpoint, "--api-key", "a", "b") as server:
        yield server


def chat(server, key, **fields):
    return server.post("/v1/chat/completions", BODY | fields, {"Authorization": f"Bearer {key}"})


def test_a_prediction_changes_only_the_counts_and_keys_share_no_drafts(server):
    plain, other_key = (chat(server, key).json() for key in "ab")
    parts = [{"type": "text", "text": ANSWER[:9]}, {"type": "text", "text": ANSWER[9:]}]
    prediction = {"type": "content", "content": parts}
    predicted = chat(server, "a", prediction=prediction, cache_salt="new").json()
    assert plain["choices"][0]["message"]["content"] == ANSWER
    assert predicted["choices"] == other_key["choices"] == plain["choices"]
    assert counts(predicted)[0] >= 3

    def total(name):
        samples = server.scrape({"Authorization": "Bearer a"}).samples
        return sum(sample.value for sample in samples if sample.name == name)

    accepted, rejected = map(sum, zip(*map(counts, (plain, other_key, predicted)), strict=True))
    assert total("vllm:spec_decode_num_accepted_tokens_total") == accepted
    assert total("vllm:spec_decode_num_accepted_tokens_per_pos_total") == accepted
    assert total("tgi_request_skipped_tokens_sum") == accepted
    assert total("vllm:spec_decode_num_draft_tokens_total") == accepted + rejected
    noise = {"prompt": [5], "seed": 0, "temperature": 2, "max_tokens": 60, "ignore_eos": True}
    first, second = (
        server.post("/v1/completions", noise, {"Authorization": f"Bearer {key}"}).json()
        for key in "ab"
    )
    assert first["choices"] == second["choices"]
    assert counts(second)[0] < 10


def test_a_prediction_that_is_no_text_is_refused_by_name(server):
    reply = chat(server, "a", prediction={"type": "content", "content": 7})
    assert (reply.status, reply.json()["error"]["param"]) == (400, "prediction.content")
