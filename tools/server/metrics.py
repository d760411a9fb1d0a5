"""Prometheus metrics. They are totals over all clients, and contain no text from a request."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

# A prefill on a CPU can take minutes.
_LATENCY_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_ENGINE_GAUGES = {
    "engine_running_sequences": ("running_count", "Sequences that hold a KV cache."),
    "engine_waiting_sequences": ("waiting_count", "Sequences that wait for memory."),
    "engine_preemptions": ("preemption_count", "Sequences that were preempted to free memory."),
    "prefix_cache_bytes": ("prefix_cache_bytes", "Size of the prefix cache."),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._add_counter("requests", "Finished POST requests.", "path", "outcome")
        self.prompt_tokens = self._add_counter("prompt_tokens", "Prompt tokens of finished sequences.")
        self.cached_tokens = self._add_counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = self._add_counter("generated_tokens", "Generated tokens.")
        self.first_token_seconds = self._add_histogram("first_token_seconds", "Time to the first token.")
        self.request_seconds = self._add_histogram("request_seconds", "Duration of POST requests.")

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(f"qmoe_{name}", description, registry=self.registry).set_function(get_value)

    def add_engine_gauges(self, get_stats: Callable[[], Any]) -> None:
        for name, (field_name, description) in _ENGINE_GAUGES.items():
            self.add_gauge(name, description, lambda field=field_name: getattr(get_stats(), field))

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"qmoe_{name}", description, labels, registry=self.registry)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"qmoe_{name}", description, buckets=_LATENCY_BUCKETS, registry=self.registry)
