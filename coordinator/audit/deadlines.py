"""Whether a coordinator passed over a timer that was due."""

from cellmesh.coordinator.audit.findings import Rule
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import TimerDetail
from cellmesh.coordinator.core.requests import Timer, WaitRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.journal.reader import Entry, Invalid
from cellmesh.journal.records import Kind, path_text

GRACE = 10_000
"""Milliseconds by which a coordinator may lag without that being worth a remark."""


def overdue(run: Run, entry: Entry, begun: int) -> bool:
    """Whether an entry from outside comes long after a deadline. `begun` is when its step began to wait.

    A busy or frozen coordinator journals the results that it holds before it fires a timer, so being
    late is no fault by itself. But timers fire in order and before any later vote, and a step that begins
    long after a deadline cannot end before the coordinator has seen that deadline.
    """
    first = run.first_timer()
    if first is None or entry.time < first.deadline:
        return False
    if entry.kind is Kind.TIMER:
        rung = run.timer(entry.path, details.read(entry, TimerDetail).kind)
        if rung is not None and rung.deadline > first.deadline:
            raise _ignored(entry, first)
        return False
    # The timeout of an inbox waits for a last look at its messages, and other steps go on meanwhile.
    waiting = run.request_at(first.path)
    searching = isinstance(waiting, WaitRequest) and waiting.subscription is not None
    if entry.kind is Kind.VOTE or (begun > first.deadline + GRACE and not searching):
        raise _ignored(entry, first)
    return entry.time > first.deadline + GRACE


def _ignored(entry: Entry, timer: Timer) -> Invalid:
    owner = repr(path_text(timer.path)) if timer.path else "the run"
    late = (entry.time - timer.deadline) / 1000
    return Invalid(
        entry.seq, Rule.TIMER, f"the {timer.kind} of {owner} fell due {late:g} s earlier and was ignored"
    )
