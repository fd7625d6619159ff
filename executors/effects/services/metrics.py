"""`metrics`: a tenant's own counters, gauges and histograms, kept in the cell's memory."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec import field

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.policy import rank
from cellmesh.executors.effects.services.calls import Arguments, Call
from cellmesh.executors.ports import Host, Rejected

if TYPE_CHECKING:
    from prometheus_client import Metric

MAX_SERIES_PER_TENANT = 2_000
MAX_LABELS = 10
MAX_LABEL_LENGTH = 200
BUCKETS = tuple(float(f"{step}e{power}") for power in range(-3, 6) for step in (1, 3))

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]{0,99}")
_TAKEN_SUFFIXES = {"count": ("_total", "_created"), "observe": ("_count", "_sum", "_bucket", "_created")}


class _Sample(Arguments, frozen=True, kw_only=True):
    name: str
    value: float
    labels: dict[str, str | int | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in (self.name, *self.labels):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} must be a letter and then up to 99 letters, digits and `_`")
        if self.labels.keys() & {"tenant", "le"}:
            raise ValueError("the labels `tenant` and `le` are set by the cell")
        if len(self.labels) > MAX_LABELS or any(
            len(str(text)) > MAX_LABEL_LENGTH for text in self.labels.values()
        ):
            raise ValueError(f"a metric takes {MAX_LABELS} labels of {MAX_LABEL_LENGTH} characters at most")


class _Count(_Sample, frozen=True, kw_only=True):
    value: float = 1


class Metrics:
    """Each tenant has its own instruments, so one's choice of labels never binds another."""

    def __init__(self) -> None:
        self._instruments: dict[tuple[str, str], tuple[list[str], Any]] = {}
        self._series: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)

    def record(self, call: Call, host: Host) -> Json:
        if rank(call.context.clearance, host) and not call.context.constant:
            raise Rejected(
                f"metrics take only {host.levels[0]!r} data and this step is {call.context.clearance!r}: "
                "give it an `input` without expressions, or declassify what it reads"
            )
        sample = call.read(_Count if call.op == "count" else _Sample)
        if call.op == "count" and sample.value < 0:
            raise Rejected(f"the count {sample.name!r} cannot go down: use the op gauge")
        stem = sample.name.removesuffix("_total") if call.op == "count" else sample.name
        name = f"cellmesh_{call.op}_{stem}"
        if name.endswith(_TAKEN_SUFFIXES.get(call.op, ())):
            raise Rejected(f"Prometheus gives the ending of {sample.name!r} a meaning of its own: rename it")
        series = self._find(call, name, sample.labels)
        getattr(series, {"count": "inc", "gauge": "set", "observe": "observe"}[call.op])(sample.value)
        return {"metric": f"{name}_total" if call.op == "count" else name}

    def _find(self, call: Call, name: str, labels: dict[str, str | int | bool]) -> Any:
        tenant, keys = call.context.tenant, sorted(labels)
        values = [
            str(labels[key]).lower() if isinstance(labels[key], bool) else str(labels[key]) for key in keys
        ]
        known, instrument = self._instruments.get((tenant, name)) or (keys, _instrument(call.op, name, keys))
        if known != keys:
            raise Rejected(
                f"the metric {name} has the labels {known}, not {keys}: use those, or another name"
            )
        series = self._series[tenant]
        if (name, *values) not in series and len(series) >= MAX_SERIES_PER_TENANT:
            raise Rejected(
                f"tenant {tenant!r} has reached {MAX_SERIES_PER_TENANT:,} series on this cell: "
                "keep ids and other unbounded values out of names and labels"
            )
        series.add((name, *values))
        self._instruments[tenant, name] = keys, instrument
        return instrument.labels(tenant, *values)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for _, instrument in list(self._instruments.values()):
            for family in instrument.collect():
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        return families.values()


def _instrument(op: str, name: str, keys: list[str]) -> Any:
    from prometheus_client import Counter, Gauge, Histogram

    about, labels = "Recorded by a workflow", ["tenant", *keys]
    if op == "observe":
        return Histogram(name, about, labels, registry=None, buckets=BUCKETS)
    return (Counter if op == "count" else Gauge)(name, about, labels, registry=None)
