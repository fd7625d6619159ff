"""What requests to models used, under the names of OpenTelemetry's conventions for generative AI.

Those forbid reporting an estimate as a count of tokens, and have no name for a cost.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from cellmesh.cell.telemetry.histogram import Histogram
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import AttemptDetail, FailedDetail
from cellmesh.executors.usage import Spent
from cellmesh.journal.records import Kind, Record

OPERATION = "chat"
PROVIDER = "openai"
"""The conventions name the API that is spoken, whoever serves it."""
TOKEN_BUCKETS = tuple(4.0**power for power in range(14))
SECONDS_BUCKETS = tuple(0.01 * 2**power for power in range(14))

_LABELS = ("tenant", "workflow", "gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")


def spent_in(end: Record) -> Spent | None:
    return details.read(end, AttemptDetail).usage if end.detail and "usage" in end.detail else None


def span_name(spent: Spent) -> str:
    return f"{OPERATION} {_model(spent)}"


def span_attributes(spent: Spent, failure: str | None) -> dict[str, str | float]:
    attributes: dict[str, str | float] = {
        "gen_ai.operation.name": OPERATION,
        "gen_ai.provider.name": PROVIDER,
        "gen_ai.request.model": _model(spent),
    }
    if _is_counted(spent):
        attributes["gen_ai.usage.input_tokens"] = spent.input_tokens
        attributes["gen_ai.usage.output_tokens"] = spent.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = spent.cached_tokens
    if spent.cost is not None:
        attributes["cellmesh.cost"] = float(spent.cost)
    if failure is not None:
        attributes["error.type"] = failure
    return attributes


class ModelCounts:
    """Those of one workflow."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[str, str], Histogram] = defaultdict(partial(Histogram, TOKEN_BUCKETS))
        self._seconds: dict[tuple[str, str], Histogram] = defaultdict(partial(Histogram, SECONDS_BUCKETS))
        self._costs: dict[str, float] = defaultdict(float)

    def add(self, spent: Spent, end: Record, seconds: float | None) -> None:
        model = _model(spent)
        if _is_counted(spent):
            self._tokens[model, "input"].observe(spent.input_tokens)
            self._tokens[model, "output"].observe(spent.output_tokens)
        if seconds is not None:
            error = details.read(end, FailedDetail).fault.value if end.kind is Kind.FAILED else ""
            self._seconds[model, error].observe(seconds)
        if spent.cost is not None:
            self._costs[model] += float(spent.cost)

    @staticmethod
    def collect(workflows: "Mapping[tuple[str, str], ModelCounts]") -> list[Metric]:
        tokens = HistogramMetricFamily(
            "gen_ai_client_token_usage", "Tokens of a request", labels=(*_LABELS, "gen_ai_token_type")
        )
        seconds = HistogramMetricFamily(
            "gen_ai_client_operation_duration_seconds", "Of a request", labels=(*_LABELS, "error_type")
        )
        costs = CounterMetricFamily("cellmesh_model_cost", "By the prices in the config", labels=_LABELS)
        for labels, counts in workflows.items():
            for family, histograms in ((tokens, counts._tokens), (seconds, counts._seconds)):
                for own, histogram in histograms.items():
                    histogram.add_to(family, (*labels, OPERATION, PROVIDER, *own))
            for model, cost in counts._costs.items():
                costs.add_metric((*labels, OPERATION, PROVIDER, model), cost)
        return [tokens, seconds, costs]


def _model(spent: Spent) -> str:
    return spent.requested or spent.model


def _is_counted(spent: Spent) -> bool:
    return spent.input_tokens > 0 and not spent.estimated
