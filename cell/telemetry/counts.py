"""The metrics that are counted as entries become durable, by the cell that coordinates the run.

They are plain numbers, touched only on the event loop: the client library's locks would cost each step more.
"""

from collections.abc import Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from cellmesh.cell.telemetry.histogram import Histogram
from cellmesh.cell.telemetry.model_usage import ModelCounts, spent_in
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.records import Kind, Path, Record

MAX_WORKFLOWS = 200
"""Pairs of tenant and workflow with series of their own. Later ones share `OTHER`."""
OTHER = "(other)"
COMMIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
STEP_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0)
RUN_BUCKETS = (0.1, 1.0, 5.0, 30.0, 120.0, 600.0, 3600.0, 21_600.0, 86_400.0, 604_800.0)

_EXECUTING, _COMPLETED, _FAILED, _INTENT = Kind.EXECUTING, Kind.COMPLETED, Kind.FAILED, Kind.INTENT


class Series:
    """Those of one workflow."""

    __slots__ = (
        "completed",
        "ended",
        "failed",
        "incidents",
        "models",
        "run_seconds",
        "started",
        "step_seconds",
    )

    def __init__(self) -> None:
        self.started = self.completed = self.failed = self.incidents = 0
        self.ended = {status.value: 0 for status in Status if status.final}
        self.run_seconds, self.step_seconds = Histogram(RUN_BUCKETS), Histogram(STEP_BUCKETS)
        self.models = ModelCounts()


class Counts:
    def __init__(self, *, named: bool = True) -> None:
        """Unless they are `named`, all workflows share one series."""
        self._named = named
        self.takeovers = 0
        self.commit_seconds = Histogram(COMMIT_BUCKETS)
        self._series: dict[tuple[str, str], Series] = {}

    def of(self, run: Summary) -> Series:
        labels = (run.tenant, run.workflow)
        if not self._named or (labels not in self._series and len(self._series) >= MAX_WORKFLOWS):
            labels = (OTHER, OTHER)
        if labels not in self._series:
            self._series[labels] = Series()
        return self._series[labels]

    def collect(self) -> list[Metric]:
        def counter(name: str, about: str, *more: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"cellmesh_{name}", about, labels=("tenant", "workflow", *more))

        def histogram(name: str, about: str) -> HistogramMetricFamily:
            return HistogramMetricFamily(f"cellmesh_{name}", about, labels=("tenant", "workflow"))

        started = counter("runs_started", "Runs whose first entry this cell wrote")
        ended = counter("runs_ended", "Runs that this cell sealed", "status")
        steps = counter("steps", "Attempts whose end this cell journalled", "result")
        incidents = counter("incidents", "Steps that were held for an operator")
        run_seconds = histogram("run_seconds", "From a run's acceptance to its seal")
        step_seconds = histogram("step_seconds", "From placing an effect to its end")
        for labels, series in self._series.items():
            started.add_metric(labels, series.started)
            for status, count in series.ended.items():
                ended.add_metric((*labels, status), count)
            steps.add_metric((*labels, _COMPLETED.value), series.completed)
            steps.add_metric((*labels, _FAILED.value), series.failed)
            incidents.add_metric(labels, series.incidents)
            series.run_seconds.add_to(run_seconds, labels)
            series.step_seconds.add_to(step_seconds, labels)
        commits = HistogramMetricFamily("cellmesh_commit_seconds", "Until an append is durable")
        self.commit_seconds.add_to(commits, ())
        takeovers = CounterMetricFamily("cellmesh_takeovers", "Runs taken from another cell", self.takeovers)
        models = ModelCounts.collect({labels: series.models for labels, series in self._series.items()})
        return [started, ended, steps, incidents, run_seconds, step_seconds, commits, takeovers, *models]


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
                series.completed += kind is _COMPLETED
                series.failed += kind is _FAILED
                placed = self._placed.pop(record.path, None)
                took = None if placed is None else (record.time - placed) / 1000
                if took is not None:
                    series.step_seconds.observe(took)
                if (spent := spent_in(record)) is not None:
                    series.models.add(spent, record, took)
            elif kind is Kind.START:
                series.started += 1
            elif kind is Kind.SEAL:
                series.ended[record.outcome or ""] += 1
                series.run_seconds.observe(max(record.time - self._started, 0) / 1000)
            elif kind is Kind.HELD:
                series.incidents += 1
