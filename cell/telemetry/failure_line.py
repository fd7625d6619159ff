"""The one line that a cell logs for a failed run. The error is a payload, so it is not in the line."""

import logging
from collections.abc import Sequence

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.records import Kind, Path, Record, path_text

log = logging.getLogger("cellmesh")


class FailureLine:
    def __init__(self, run: Summary) -> None:
        self._run = run
        self._step: tuple[Path, int] | None = None

    def committed(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.kind is Kind.FAILED and record.path:
                # A node fails with the step inside it, which says more.
                inner = self._step[0] if self._step else ()
                if len(inner) <= len(record.path) or inner[len(record.path) - 1][0] != record.path[-1][0]:
                    self._step = record.path, record.attempt
            elif record.kind is Kind.COMPLETED and self._step and self._step[0] == record.path:
                self._step = None
            elif record.kind is Kind.SEAL and record.outcome == Status.FAILED:
                run, step = self._run, self._step
                last = f" (last failure: {path_text(step[0])!r}, attempt {step[1]})" if step else ""
                advice = f"see `cellmesh show {run.id}` and `cellmesh logs {run.id}`"
                log.warning("run %s of %r failed%s: %s", run.id, run.workflow, last, advice)
