"""Prometheus metrics, under vLLM's names where they mean the same. docs/monitoring.md lists them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from nybble import _core
from nybble._server.choice import Choice

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GAP_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineCollector(engine, model_name))
        ProcessCollector(registry=self._registry)

        def histogram(name: str, description: str, buckets: Sequence[float]) -> _Histogram:
            made = _Histogram(name, description, buckets, model_name)
            self._registry.register(made)
            return made

        gaps = histogram("vllm:inter_token_latency_seconds", "Between a sequence's outputs.", _GAP_SECONDS)
        self.count_gap = gaps.observe
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.", _SECONDS)
        self._latency = histogram("vllm:e2e_request_latency_seconds", "To the last token.", _SECONDS)
        self._token_time = histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean, after the first.", _SECONDS
        )
        self._queue = histogram("vllm:request_queue_time_seconds", "Until a first step.", _SECONDS)
        self._prefill = histogram("vllm:request_prefill_time_seconds", "From then to a token.", _SECONDS)
        self._decode = histogram("vllm:request_decode_time_seconds", "From then to the last.", _SECONDS)
        self._inference = histogram("vllm:request_inference_time_seconds", "Prefill and decode.", _SECONDS)
        self._longest_output = histogram(
            "vllm:request_max_num_generation_tokens", "The longest of a request's outputs.", _TOKENS
        )
        self._prompt_tokens = histogram("vllm:request_prompt_tokens", "Lengths of prompts.", _TOKENS)
        self._output_tokens = histogram("vllm:request_generation_tokens", "Lengths of outputs.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Sequences that ended.", labels, registry=self._registry)
        self._ended = {why: ended.labels(model_name, why) for why in ("stop", "length", "abort", "error")}
        self._refused = Counter("nybble:http_errors", "Error replies.", ["status"], registry=self._registry)
        # sglang-router cannot merge the metrics of replicas if one of them has a family without samples.
        for status in (400, 500):
            self._refused.labels(status)

    def count_first_token(self, choice: Choice, arrived_at: float, queued_at: float) -> None:
        self._first_token.observe(choice.first_output_at - arrived_at)
        self._queue.observe(choice.started_at - queued_at)
        self._prefill.observe(choice.first_output_at - choice.started_at)

    def count_finished(self, choice: Choice, arrived_at: float) -> None:
        decode_seconds = choice.last_output_at - choice.first_output_at
        self._latency.observe(choice.last_output_at - arrived_at)
        self._decode.observe(decode_seconds)
        self._inference.observe(choice.last_output_at - choice.started_at)
        if len(choice.tokens) > 1:
            self._token_time.observe(decode_seconds / (len(choice.tokens) - 1))
        self._prompt_tokens.observe(len(choice.prompt))
        self._output_tokens.observe(len(choice.tokens))
        self.count_ended(str(choice.finish_reason))

    def count_answered(self, choices: Sequence[Choice]) -> None:
        self._longest_output.observe(max([len(choice.tokens) for choice in choices]))

    def count_ended(self, reason: str) -> None:
        self._ended[reason].inc()

    def count_error(self, status: int) -> None:
        self._refused.labels(status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _Histogram(Collector):
    """Without the library's locks and scan: only the event loop touches it, but for every token."""

    def __init__(self, name: str, description: str, buckets: Sequence[float], model_name: str) -> None:
        self._name = name
        self._description = description
        self._buckets = buckets
        self._model_name = model_name
        self._counts = [0] * (len(buckets) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._buckets, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=["model_name"])
        bounds = [*map(floatToGoString, self._buckets), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric([self._model_name], buckets, self._sum)
        yield family


class _EngineCollector(Collector):
    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        now = self._engine.statistics()
        gauges = [
            ("vllm:num_requests_running", "Sequences in the batch.", now["running"]),
            ("vllm:num_requests_waiting", "Sequences in the queue.", now["waiting"]),
            ("vllm:kv_cache_usage_perc", "Of the fullest pool of state, from 0 to 1.", now["state_usage"]),
            ("nybble:kv_pages", "Pages in the KV cache.", now["kv_pages"]),
            ("nybble:kv_pages_in_use", "Pages that requests hold.", now["kv_pages_in_use"]),
        ]
        counters = [
            ("vllm:prompt_tokens", "Tokens of prompts.", now["prompt_tokens"]),
            ("vllm:generation_tokens", "Tokens generated.", now["output_tokens"]),
            ("vllm:prefix_cache_queries", "Tokens of prompts, cached or not.", now["prompt_tokens"]),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", now["cached_prompt_tokens"]),
            ("vllm:num_preemptions", "Times that a sequence gave up its pages.", now["preemptions"]),
            ("nybble:steps", "Steps of the engine.", now["steps"]),
        ]
        if accepted := now["accepted_tokens"]:
            counters += [
                ("vllm:spec_decode_num_drafts", "Drafts verified.", now["drafts"]),
                ("vllm:spec_decode_num_draft_tokens", "Tokens of those drafts.", now["draft_tokens"]),
                ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted.", sum(accepted)),
            ]
            yield self._accepted_by_position(accepted)
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, description, value in values:
                family = kind(name, description, labels=["model_name"])
                family.add_metric([self._model_name], value)
                yield family

    def _accepted_by_position(self, accepted: Sequence[int]) -> Metric:
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted, by their place in a draft.",
            labels=["model_name", "position"],
        )
        for position, count in enumerate(accepted):
            family.add_metric([self._model_name, str(position)], count)
        return family
