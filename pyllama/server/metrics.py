"""The engine's statistics and the HTTP traffic, for Prometheus."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from pyllama import Engine
from pyllama.engine import stats
from pyllama.engine.engine import counters_of

# The help texts, by the field of `EngineStats`. A metric has its field's name unless it is renamed.
GAUGES = {
    "queued": "Requests that wait to start. Each choice counts as a request.",
    "running": "Requests that are being decoded.",
    "parked": "Requests that were preempted, and wait to go on.",
    "cells": "Tokens that the KV cache has room for now.",
    "cells_used": "Tokens in the KV cache, including those kept from finished requests.",
    "parked_bytes": "Memory outside the KV cache that holds prefixes, and preempted requests.",
    "tokens_per_second": "Tokens generated a second, over the last five seconds of work.",
    "prompt_tokens_per_second": "Prompt tokens decoded a second, over the last five seconds of it.",
    "time_to_first_token": "Median time to the first token, over the last thousand requests.",
    "time_to_first_token_p99": "99th percentile of that time, over the last thousand requests.",
}
COUNTERS = {
    "finished": "Requests that have ended, including those that failed or were cancelled.",
    "failed": "Requests that ended with an error in the engine.",
    "times_parked": "Times that a running request was preempted.",
    "prompt_tokens": "Tokens in the prompts of started requests, whether cached or not.",
    "cached_tokens": "Prompt tokens that came from a cache, and so were not decoded.",
    "cache_hits": "Requests that found some of their prompt in a cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens that speculation guessed, and the model checked.",
    "accepted_tokens": "Guessed tokens that were right.",
    "store_hits": "Lookups in the store that found more of a prompt than was at hand.",
    "store_misses": "Lookups in the store that found nothing of use.",
    "store_writes": "Texts whose new part was written to the store.",
    "store_errors": "Reads and writes of the store that failed, timed out or were dropped.",
}
_RENAMED = {
    "queued": "requests_queued",
    "running": "requests_running",
    "parked": "requests_parked",
    "time_to_first_token": "time_to_first_token_median_seconds",
    "time_to_first_token_p99": "time_to_first_token_p99_seconds",
}
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        now, counters = self._engine.stats(), counters_of(self._engine)
        for family, fields in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for field, about in fields.items():
                if (value := getattr(now, field)) is not None:
                    yield family(f"pyllama_{_RENAMED.get(field, field)}", about, value)
        yield GaugeMetricFamily(
            "pyllama_cache_usage_ratio",
            "The share of the KV cache's present size that holds tokens.",
            now.cells_used / max(now.cells, 1),
        )
        yield GaugeMetricFamily(
            "pyllama_cache_hit_ratio",
            "The share of all prompt tokens so far that came from a cache.",
            now.cached_tokens / max(now.prompt_tokens, 1),
        )
        yield _histogram(
            "pyllama_time_to_first_token_seconds",
            "Time from giving the engine a request to its first token.",
            counters.first_tokens,
        )
        yield _histogram(
            "pyllama_inter_token_latency_seconds",
            "Time from one token of an answer to the next.",
            counters.token_gaps,
        )


def _histogram(name: str, about: str, durations: stats.Histogram) -> Metric:
    bounds = map(floatToGoString, (*stats.BUCKET_SECONDS, float("inf")))
    buckets = list(zip(bounds, itertools.accumulate(durations.counts), strict=True))
    return HistogramMetricFamily(name, about, buckets, durations.seconds)


def request_durations(registry: CollectorRegistry) -> Histogram:
    name = "pyllama_http_request_duration_seconds"
    about = "Time from an HTTP request's arrival to the end of its response."
    return Histogram(name, about, ["route", "status"], registry=registry, buckets=_SECONDS)
