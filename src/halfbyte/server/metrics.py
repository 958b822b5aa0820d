"""A model's metrics under vLLM's and TGI's names, so that their dashboards keep working."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal

from prometheus_client.metrics_core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.messages import Capacity, Stats
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.options import Settings
from halfbyte.runtime.memory import MemoryLimits
from halfbyte.server.channel import StepReport
from halfbyte.server.server_metrics import SECONDS, ServerMetrics

Outcome = Literal["finished", "cancelled", "failed"]
Refusal = Literal["overloaded", "validation"]

_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

# What each histogram measures, with its help and its names.
# fmt: off
_HISTOGRAMS = {
    # Once for each sequence.
    "first_token": ("Seconds to the first token.", "vllm:time_to_first_token_seconds"),
    "next_token": ("Seconds between tokens.", "vllm:inter_token_latency_seconds"),
    "duration": ("Seconds to the last token.",
                 "vllm:e2e_request_latency_seconds", "tgi_request_duration"),
    "queue": ("Seconds in the queue.",
              "vllm:request_queue_time_seconds", "tgi_request_queue_duration"),
    "inference": ("Seconds after the queue.",
                  "vllm:request_inference_time_seconds", "tgi_request_inference_duration"),
    "prefill": ("Seconds from the queue to the first token.", "vllm:request_prefill_time_seconds"),
    "decode": ("Seconds from the first token to the last.", "vllm:request_decode_time_seconds"),
    "decode_per_token": ("Seconds for each token after the first.",
                         "vllm:request_time_per_output_token_seconds"),
    "inference_per_token": ("Seconds after the queue, for each token.",
                            "tgi_request_mean_time_per_token_duration"),
    "prompt": ("Tokens in the prompt.", "vllm:request_prompt_tokens", "tgi_request_input_length"),
    "uncached": ("Tokens of the prompt that the cache lacked.",
                 "vllm:request_prefill_kv_computed_tokens"),
    "generated": ("Tokens generated.",
                  "vllm:request_generation_tokens", "tgi_request_generated_tokens"),
    "accepted": ("Tokens that drafts had right.", "tgi_request_skipped_tokens"),
    # Once for each request.
    "validation": ("Seconds checking and tokenizing.", "tgi_request_validation_duration"),
    "max_tokens": ("Tokens allowed.",
                   "vllm:request_params_max_tokens", "tgi_request_max_new_tokens"),
    "choices": ("Sequences asked for.", "vllm:request_params_n"),
    "longest": ("Tokens generated for the longest choice.",
                "vllm:request_max_num_generation_tokens"),
    # Once for each step.
    "step_tokens": ("Tokens in a step.", "vllm:iteration_tokens_total"),
    "batch": ("Seconds to read prompts, or for a step that reads none.",
              "tgi_batch_inference_duration"),
    "forward": ("Seconds of a step inside the model.", "tgi_batch_forward_duration"),
    "detokenize": ("Seconds to turn a step's tokens into text.", "tgi_batch_decode_duration"),
}
# fmt: on
# TGI's histograms of batches have a series for each method, and the others have only one.
_METHODS = dict.fromkeys(("batch", "forward", "detokenize"), ("prefill", "decode"))


class _Series:
    """One histogram's counts. The client library's locks are too slow to take for every token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        names = map(floatToGoString, (*self._bounds, "inf"))
        return list(zip(names, accumulate(self._counts), strict=True))


class Metrics(ServerMetrics):
    """A server's metrics. Those that count vLLM's requests count sequences, and TGI's requests."""

    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._stats = Stats()
        self._model = {"model_name": model_name}
        self._cache_config: dict[str, str] = {}
        self._requests = self._cached_tokens = 0
        self._outcomes = Counter[str]()
        self._finishes = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self._series = {
            (measure, method): _Series(SECONDS if meaning.startswith("Seconds") else _COUNTS)
            for measure, (meaning, *_) in _HISTOGRAMS.items()
            for method in _METHODS.get(measure, ("",))
        }
        self._registry.register(self)

    def observe(self, measure: str, value: float, method: str = "") -> None:
        """Adds a value to one entry of `_HISTOGRAMS`. Only the event loop may call it."""
        self._series[measure, method].observe(value)

    def describe_cache(self, settings: Settings, capacity: Capacity) -> None:
        config = {
            "block_size": BLOCK_TOKENS,
            "num_gpu_blocks": self._stats.blocks_total,  # vLLM's name, on any device
            "kv_cache_size_tokens": capacity.cache_tokens,
            "kv_cache_memory_bytes": capacity.cache_bytes,
            "cache_dtype": settings.kv_cache_dtype,
            "enable_prefix_caching": settings.prefix_caching,
            "gpu_memory_utilization": settings.memory_utilization or MemoryLimits.memory_fraction,
        }
        self._cache_config = {name: str(value) for name, value in config.items()}

    def submitted(self, generation: Generation) -> None:
        self._requests += 1
        self.observe("max_tokens", generation.choices[0].engine_request.max_tokens)
        self.observe("choices", len(generation.choices))

    def refused(self, cause: Refusal) -> None:
        self._requests += 1
        self._outcomes[cause] += 1

    def stepped(self, report: StepReport, detokenize_seconds: float) -> None:
        """Takes a report of the engine, and the time that it took to hand out its updates."""
        before, self._stats = self._stats, report.stats
        if prefills := [update.prefill for update in report.updates if update.prefill]:
            self._cached_tokens += sum(prefill.cached_tokens for prefill in prefills)
            # All of a long prompt's steps: TGI's dashboard takes this for the first token's time.
            self.observe("batch", max(prefill.seconds for prefill in prefills), "prefill")
        if (step := report.stats.last_step) and report.stats.steps > before.steps:
            method = "prefill" if step.reads_prompts else "decode"
            self.observe("step_tokens", step.tokens)
            self.observe("forward", step.forward_seconds, method)
            self.observe("detokenize", detokenize_seconds, method)
            if not step.reads_prompts:
                self.observe("batch", step.seconds + detokenize_seconds, method)

    def choice_finished(self, choice: Choice, reason: str, seconds: float, decode: float) -> None:
        """Takes the seconds since the request arrived, and since the choice's first token."""
        self._finishes[reason] += 1
        prefill, tokens = choice.prefill, choice.token_count
        inference = prefill.seconds + decode
        for measure, value in {
            "duration": seconds,
            "queue": prefill.queue_seconds,
            "inference": inference,
            "prefill": prefill.seconds,
            "decode": decode,
            "decode_per_token": decode / max(tokens - 1, 1),
            "inference_per_token": inference / max(tokens, 1),
            "prompt": len(choice.prompt_ids),
            "uncached": len(choice.prompt_ids) - prefill.cached_tokens,
            "generated": tokens,
            "accepted": choice.accepted,
        }.items():
            self.observe(measure, value)

    def ended(self, generation: Generation, outcome: Outcome) -> None:
        self._outcomes[outcome] += 1
        if outcome == "finished":
            self.observe("longest", max(choice.token_count for choice in generation.choices))
        else:
            self._finishes["abort" if outcome == "cancelled" else "error"] += generation.unfinished

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        usage = stats.blocks_used / max(stats.blocks_total, 1)
        for name, meaning, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", stats.running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of the KV cache that requests hold.", usage),
            ("vllm:gpu_cache_usage_perc", "The same, under its earlier name.", usage),
            ("tgi_batch_current_size", "Sequences in the batch.", stats.running),
            ("tgi_batch_current_max_tokens", "Tokens that they may reach.", stats.reserved_tokens),
            ("tgi_queue_size", "Sequences in the queue.", stats.waiting),
            ("halfbyte_kv_blocks_cached", "Blocks kept for their prefixes.", stats.blocks_cached),
        ):
            yield self._family(name, meaning, "gauge", value)
        for name, meaning, value in (
            ("vllm:prompt_tokens", "Prompt tokens read.", stats.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Those that the cache held.", self._cached_tokens),
            ("vllm:generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("vllm:num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens sought in the cache.", stats.prefix_queries),
            ("vllm:prefix_cache_hits", "Tokens found in the cache.", stats.prefix_hits),
            ("vllm:spec_decode_num_drafts", "Drafts checked.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Their tokens.", stats.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Those that were right.", sum(stats.accepted)),
            ("halfbyte_engine_steps", "Steps that the engine has run.", stats.steps),
        ):
            yield self._family(name, meaning, "counter", value)
        if config := self._cache_config:
            yield self._family("vllm:cache_config_info", "The KV cache.", "gauge", 1, **config)
            awake = "The engine is running; it never sleeps."
            yield self._family("vllm:engine_sleep_state", awake, "gauge", 1, sleep_state="awake")

        waiting = Metric("vllm:num_requests_waiting_by_reason", "The queue, by cause.", "gauge")
        for reason, count in ("capacity", stats.waiting), ("deferred", 0):
            waiting.add_sample(waiting.name, {**self._model, "reason": reason}, count)
        yield waiting

        places = Metric("vllm:spec_decode_num_accepted_tokens_per_pos", "By place.", "counter")
        for place, count in enumerate(stats.accepted):
            labels = {**self._model, "position": str(place)}
            places.add_sample(f"{places.name}_total", labels, count)
        yield places

        finishes = Metric("vllm:request_success", "Sequences ended.", "counter")
        for reason, count in self._finishes.items():
            labels = {**self._model, "finished_reason": reason}
            finishes.add_sample("vllm:request_success_total", labels, count)
        yield finishes

        # TGI's counters have no "_total", which the client library adds to anything so typed.
        yield self._family("tgi_request_count", "Requests to generate.", "unknown", self._requests)
        finished = self._outcomes["finished"]
        yield self._family("tgi_request_success", "Requests finished.", "unknown", finished)
        failures = Metric("tgi_request_failure", "Requests not finished.", "unknown")
        for cause in ("cancelled", "failed", "overloaded", "validation"):
            failures.add_sample(failures.name, {"err": cause}, self._outcomes[cause])
        yield failures

        for measure, (meaning, *names) in _HISTOGRAMS.items():
            yield from (self._histogram(measure, name, meaning) for name in names)

    def _family(self, name: str, meaning: str, kind: str, value: float, **labels: str) -> Metric:
        family = Metric(name, meaning, kind)
        sample = f"{name}_total" if kind == "counter" else name
        family.add_sample(sample, self._labels(name) | labels, value)
        return family

    def _histogram(self, measure: str, name: str, meaning: str) -> Metric:
        labels = self._labels(name)
        family = HistogramMetricFamily(name, meaning, labels=[*labels] or ["method"])
        for method in _METHODS.get(measure, ("",)):
            series = self._series[measure, method]
            family.add_metric(
                [method] if method else [*labels.values()], series.buckets(), series.sum
            )
        return family

    def _labels(self, name: str) -> dict[str, str]:
        return self._model if name.startswith("vllm:") else {}
