"""The Prometheus metrics that need no model: HTTP requests, and what the processes use."""

import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace

import prometheus_client
import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5),
    *(0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320, 640, 2560),
)
"""The buckets of every histogram of durations."""


class ServerMetrics:
    """A registry with the `http_` metrics that vLLM has, and the usual `process_` ones.

    Args:
        descendants: Whether `process_` metrics include the processes that this one has started.
    """

    def __init__(self, *, descendants: bool = True) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(_ProcessCollector(descendants))
        labels = ("handler", "method")
        self._http_requests = Counter(
            "http_requests", "Requests answered.", (*labels, "status"), registry=registry
        )
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "Seconds to the reply's end.",
            labels,
            buckets=SECONDS,
            registry=registry,
        )

    def answered(self, handler: str, method: str, status: int, seconds: float) -> None:
        """Counts an HTTP request. `handler` is its route's path, with any parameters unfilled."""
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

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


def render_together(snapshots: Iterable[list[Metric]]) -> bytes:
    """Renders several replicas' metrics, with each name once and all of its samples under it."""
    merged: dict[str, Metric] = {}
    for families in snapshots:
        for family in families:
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=merged.values))


class _ProcessCollector:
    """Sums over processes what the client library's collector reports of one."""

    def __init__(self, descendants: bool) -> None:
        self._descendants = descendants

    def collect(self) -> Iterator[Metric]:
        server = psutil.Process()
        resident = virtual = files = 0
        seconds = 0.0
        for process in (server, *(server.children(recursive=True) if self._descendants else ())):
            with suppress(psutil.Error):
                memory, times = process.memory_info(), process.cpu_times()
                resident += memory.rss
                virtual += memory.vms
                seconds += times.user + times.system
                if self._descendants:  # those that have ended, or the counter would fall
                    seconds += times.children_user + times.children_system
                files += process.num_fds()
        yield CounterMetricFamily("process_cpu_seconds", "User and system CPU time.", seconds)
        for name, meaning, value in (
            ("resident_memory_bytes", "Resident memory.", resident),
            ("virtual_memory_bytes", "Virtual memory.", virtual),
            ("open_fds", "Open files.", files),
            ("max_fds", "The limit on open files.", resource.getrlimit(resource.RLIMIT_NOFILE)[0]),
            ("start_time_seconds", "The server's start, in Unix time.", server.create_time()),
        ):
            yield GaugeMetricFamily(f"process_{name}", meaning, value)
