"""Prometheus metrics under vLLM's and TGI's names, so that their dashboards keep working."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Literal

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from halfbyte.engine.messages import Stats
from halfbyte.frontend.generation import Choice

Outcome = Literal["finished", "cancelled", "failed"]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 320)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics:
    """A server's metrics. Histograms count sequences, and `tgi_request_count` HTTP requests."""

    def __init__(self, model_name: str) -> None:
        self.stats = Stats()
        self._model = {"model_name": model_name}
        self._requests = 0
        self._outcomes = Counter[str]()
        self._finishes = Counter({"stop": 0, "length": 0})
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return self._histogram(name, f"Seconds {meaning}.", _SECONDS)

        def tokens(name: str, meaning: str) -> Histogram:
            return self._histogram(name, f"Tokens {meaning}.", _TOKENS)

        self.first_token = seconds("vllm:time_to_first_token_seconds", "to the first token")
        self.next_token = seconds("vllm:inter_token_latency_seconds", "between tokens")
        self.validation = seconds("tgi_request_validation_duration", "checking and tokenizing")
        self._inference = seconds("tgi_request_inference_duration", "after the queue")
        self._per_token = seconds("tgi_request_mean_time_per_token_duration", "a token")
        self._max_new = tokens("tgi_request_max_new_tokens", "allowed")
        self._duration = (
            seconds("vllm:e2e_request_latency_seconds", "to the last token"),
            seconds("tgi_request_duration", "to the last token"),
        )
        self._queue = (
            seconds("vllm:request_queue_time_seconds", "in the queue"),
            seconds("tgi_request_queue_duration", "in the queue"),
        )
        self._prompt = (
            tokens("vllm:request_prompt_tokens", "in the prompt"),
            tokens("tgi_request_input_length", "in the prompt"),
        )
        self._generated = (
            tokens("vllm:request_generation_tokens", "generated"),
            tokens("tgi_request_generated_tokens", "generated"),
        )

    def submitted(self, max_tokens: int) -> None:
        self._requests += 1
        self._max_new.observe(max_tokens)

    def overloaded(self) -> None:
        self._requests += 1
        self._outcomes["overloaded"] += 1

    def choice_finished(self, choice: Choice, reason: str, seconds: float) -> None:
        self._finishes[reason] += 1
        inference = max(seconds - choice.prefill.queue_seconds, 0.0)
        self._inference.observe(inference)
        self._per_token.observe(inference / max(choice.token_count, 1))
        for histograms, value in (
            (self._duration, seconds),
            (self._queue, choice.prefill.queue_seconds),
            (self._prompt, len(choice.prompt_ids)),
            (self._generated, choice.token_count),
        ):
            for histogram in histograms:
                histogram.observe(value)

    def ended(self, outcome: Outcome) -> None:
        self._outcomes[outcome] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def snapshot(self, replica: str) -> list[Metric]:
        """Returns every metric with a replica's label, for `render_together`."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in family.samples
            ]
        return families

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        usage = stats.blocks_used / max(stats.blocks_total, 1)
        for name, meaning, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", stats.running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of the KV cache that requests hold.", usage),
            ("vllm:gpu_cache_usage_perc", "The same, under its earlier name.", usage),
            ("tgi_batch_current_size", "Sequences in the batch.", stats.running),
            ("tgi_queue_size", "Sequences in the queue.", stats.waiting),
            ("halfbyte_kv_blocks_cached", "Blocks kept for their prefixes.", stats.blocks_cached),
        ):
            yield self._family(name, meaning, "gauge", value)
        for name, meaning, value in (
            ("vllm:prompt_tokens", "Prompt tokens read.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("vllm:num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens sought in the cache.", stats.prefix_queries),
            ("vllm:prefix_cache_hits", "Tokens found in the cache.", stats.prefix_hits),
            ("halfbyte_engine_steps", "Steps that the engine has run.", stats.steps),
        ):
            yield self._family(name, meaning, "counter", value)

        finishes = Metric("vllm:request_success", "Sequences finished.", "counter")
        for reason, count in self._finishes.items():
            labels = {**self._model, "finished_reason": reason}
            finishes.add_sample("vllm:request_success_total", labels, count)
        yield finishes

        # TGI's counters have no "_total", which the client library adds to anything so typed.
        yield self._family("tgi_request_count", "Requests to generate.", "unknown", self._requests)
        finished = self._outcomes["finished"]
        yield self._family("tgi_request_success", "Requests finished.", "unknown", finished)
        failures = Metric("tgi_request_failure", "Requests not finished.", "unknown")
        for cause in ("cancelled", "failed", "overloaded"):
            failures.add_sample(failures.name, {"err": cause}, self._outcomes[cause])
        yield failures

    def _family(self, name: str, meaning: str, kind: str, value: float) -> Metric:
        family = Metric(name, meaning, kind)
        family.add_sample(f"{name}_total" if kind == "counter" else name, self._labels(name), value)
        return family

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        labels = self._labels(name)
        histogram = Histogram(name, meaning, labels, buckets=buckets, registry=self._registry)
        return histogram.labels(**labels) if labels else histogram

    def _labels(self, name: str) -> dict[str, str]:
        return self._model if name.startswith("vllm:") else {}


def render_together(snapshots: Iterable[list[Metric]]) -> bytes:
    """Renders several replicas' metrics, with each name once and all of its samples under it."""
    merged: dict[str, Metric] = {}
    for families in snapshots:
        for family in families:
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=merged.values))
