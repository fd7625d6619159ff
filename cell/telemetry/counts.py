"""The metrics that are counted as entries become durable, by the cell that coordinates the run."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.journal.records import Kind, Path, Record

MAX_WORKFLOWS = 200
"""Pairs of tenant and workflow with series of their own. Later ones share `OTHER`."""
OTHER = "(other)"
COMMIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
STEP_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 1800)
RUN_BUCKETS = (0.1, 1, 5, 30, 120, 600, 3600, 6 * 3600, 86_400, 7 * 86_400)

_EXECUTING, _COMPLETED, _FAILED, _INTENT = Kind.EXECUTING, Kind.COMPLETED, Kind.FAILED, Kind.INTENT


class Counts:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        by = ("tenant", "workflow")

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, namespace="cellmesh", registry=registry)

        def histogram(name: str, about: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(name, about, labels, namespace="cellmesh", registry=registry, buckets=buckets)

        self.started = counter("runs_started", "Runs whose first entry this cell wrote", *by)
        self.ended = counter("runs_ended", "Runs that this cell sealed", *by, "status")
        self.steps = counter("steps", "Attempts whose end this cell journalled", *by, "result")
        self.incidents = counter("incidents", "Steps that were held for an operator", *by)
        self.takeovers = counter("takeovers", "Runs taken from a cell that died, lost its lease or drained")
        self.run_seconds = histogram("run_seconds", "From a run's acceptance to its seal", RUN_BUCKETS, *by)
        self.step_seconds = histogram("step_seconds", "From placing an effect to its end", STEP_BUCKETS, *by)
        self.commit_seconds = histogram("commit_seconds", "Until an append is durable", COMMIT_BUCKETS)
        self._series: dict[tuple[str, str], Series] = {}

    def of(self, run: Summary) -> "Series":
        labels = (run.tenant, run.workflow)
        if labels not in self._series and len(self._series) >= MAX_WORKFLOWS:
            labels = (OTHER, OTHER)
        if labels not in self._series:
            self._series[labels] = Series(self, labels)
        return self._series[labels]


class Series:
    """Those of one workflow. Labels are looked up here, and not at each step."""

    def __init__(self, counts: Counts, labels: tuple[str, str]) -> None:
        self.started = counts.started.labels(*labels)
        self.ended = {each.value: counts.ended.labels(*labels, each) for each in Status if each.final}
        self.completed = counts.steps.labels(*labels, _COMPLETED)
        self.failed = counts.steps.labels(*labels, _FAILED)
        self.incidents = counts.incidents.labels(*labels)
        self.run_seconds = counts.run_seconds.labels(*labels)
        self.step_seconds = counts.step_seconds.labels(*labels)


class RunCounts:
    def __init__(self, counts: Counts, run: Summary) -> None:
        self._series, self._commits, self._started = counts.of(run), counts.commit_seconds, run.started
        self._placed: dict[Path, int] = {}

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        series = self._series
        self._commits.observe(seconds)
        for record in records:
            kind = record.kind
            if kind is _INTENT:
                continue
            if kind is _EXECUTING:
                if record.cell is not None:
                    self._placed[record.path] = record.time
            elif kind is _COMPLETED or kind is _FAILED:
                (series.completed if kind is _COMPLETED else series.failed).inc()
                if (placed := self._placed.pop(record.path, None)) is not None:
                    series.step_seconds.observe((record.time - placed) / 1000)
            elif kind is Kind.START:
                series.started.inc()
            elif kind is Kind.SEAL:
                series.ended[record.outcome or ""].inc()
                series.run_seconds.observe(max(record.time - self._started, 0) / 1000)
            elif kind is Kind.HELD:
                series.incidents.inc()
