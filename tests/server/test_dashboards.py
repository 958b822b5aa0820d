"""The metrics that TGI's and vLLM's own Grafana dashboards query are there, and true."""

import time

import psutil
import pytest

from tests.support.server import wait_until

TOKENS = 20


def growth(server, *requests):
    """Sends requests, and returns a function that gives what a metric grew by."""
    before = server.scrape()
    for path, body in requests:
        reply = server.post(path, body)
        server.wait_for_log(f"id={reply.headers['x-request-id']}")
    after = server.scrape()
    return lambda name, **labels: after(name, **labels) - (before(name, **labels) or 0)


def test_a_requests_time_is_divided_into_its_phases(api):
    body = {"prompt": [7] * 70, "max_tokens": TOKENS, "ignore_eos": True, "cache_salt": "phases"}
    started = time.monotonic()
    grew = growth(api, ("/v1/completions", body))
    elapsed = time.monotonic() - started

    prefill, decode, per_token, inference = (
        grew(f"vllm:request_{name}_seconds_sum")
        for name in ("prefill_time", "decode_time", "time_per_output_token", "inference_time")
    )
    first_token = grew("vllm:time_to_first_token_seconds_sum")
    assert 0 < prefill < first_token
    assert first_token + decode == pytest.approx(grew("vllm:e2e_request_latency_seconds_sum"))
    assert first_token + decode < elapsed
    assert decode == pytest.approx(grew("vllm:inter_token_latency_seconds_sum"))
    assert (per_token, inference) == pytest.approx((decode / (TOKENS - 1), prefill + decode))
    assert grew("tgi_batch_inference_duration_sum", method="prefill") == pytest.approx(prefill)

    drafted, accepted = (
        grew(f"vllm:spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")
    )
    steps = TOKENS - 1 - accepted
    for name in ("inference", "forward", "decode"):
        count = f"tgi_batch_{name}_duration_count"
        assert (grew(count, method="prefill"), grew(count, method="decode")) == (1, steps)
    forward, step = (
        grew(f"tgi_batch_{name}_duration_sum", method="decode") for name in ("forward", "inference")
    )
    assert 0 < forward < step < elapsed
    assert grew("vllm:iteration_tokens_total_sum") == 70 + steps + drafted
    assert grew("vllm:request_max_num_generation_tokens_sum") == TOKENS

    buckets = [
        grew("tgi_request_generated_tokens_bucket", le=le) for le in ("10.0", "20.0", "+Inf")
    ]
    assert buckets == [0, 1, 1]

    again = growth(api, ("/v1/completions", body))
    assert again("vllm:prompt_tokens_cached_total") == 64
    assert again("vllm:request_prefill_kv_computed_tokens_sum") == 6


def test_requests_are_counted_by_route_and_status(api):
    grew = growth(
        api,
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
        ("/generate", {"inputs": "a", "parameters": {"top_p": 7}}),
        ("/v1/models/anything", {}),
        ("/anything", {}),
    )
    for status in ("2xx", "4xx"):
        assert grew("http_requests_total", handler="/generate", method="POST", status=status) == 1
    assert grew("http_requests_total") == 4
    assert (grew("tgi_request_count"), grew("tgi_request_failure", err="validation")) == (2, 1)
    assert "anything" not in api.get("/metrics").text


def test_the_cache_is_described_as_the_summary_gives_it(api):
    wait_until(lambda: not api.metric("vllm:num_requests_running"), "an idle server")
    metrics = api.scrape()
    (info,) = (sample for sample in metrics.samples if sample.name == "vllm:cache_config_info")
    tokens = int(info.labels["block_size"]) * int(info.labels["num_gpu_blocks"])
    assert f"up to {tokens:,} tokens" in api.log
    assert (info.value, info.labels["enable_prefix_caching"]) == (1, "True")
    assert metrics("tgi_batch_current_max_tokens") == 0


def test_process_metrics_include_the_engine(api):
    processes = [psutil.Process(api.process.pid), *api.children()]
    metrics = api.scrape()
    resident = sum(process.memory_info().rss for process in processes)
    assert metrics("process_resident_memory_bytes") == pytest.approx(resident, rel=0.05)
    seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
    assert metrics("process_cpu_seconds_total") == pytest.approx(seconds, abs=0.2)
