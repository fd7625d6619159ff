"""The ids of a run's trace. They follow from the run and the path, so every cell arrives at the same ones."""

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.records import Path


def trace_id(run: Summary) -> str:
    return keys.tag("trace", run.root or run.id) if run.traceparent is None else run.traceparent[3:35]


def span_id(run: str, path: Path = (), attempt: int = 0) -> str:
    """Of an attempt or, without a path, of the run itself."""
    return keys.tag("span", run, path, attempt)[:16]


def traceparent(run: Summary, path: Path, attempt: int) -> str:
    """The W3C header that puts whatever a step starts elsewhere under the step's own span."""
    flags = "01" if run.traceparent is None else run.traceparent[-2:]
    return f"00-{trace_id(run)}-{span_id(run.id, path, attempt)}-{flags}"
