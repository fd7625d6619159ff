"""Whose votes a run waits for, as its summary records it so that people can find their approvals."""

from collections import Counter

from cellmesh.coordinator.core.waits import Waiting
from cellmesh.coordinator.driver import keys

MAX_ASKED = 16
"""Names and roles under which one run is indexed."""
MANY = "many"
"""Stands for more than that. Everybody's query looks at these runs."""


def tag(approver: str) -> str:
    return keys.tag(approver)[:16]


class Asking:
    def __init__(self) -> None:
        self._open: set[Waiting] = set()
        self._approvers: Counter[str] = Counter()

    def notice(self, step: Waiting, is_open: bool) -> None:
        if is_open == (step in self._open):
            return
        (self._open.add if is_open else self._open.remove)(step)
        for approver in step.wait.detail.get("approvers", ()):
            self._approvers[approver] += 1 if is_open else -1
            if not self._approvers[approver]:
                del self._approvers[approver]

    def asks(self) -> tuple[str, ...]:
        if not self._approvers:
            return ()
        return (MANY,) if len(self._approvers) > MAX_ASKED else tuple(sorted(map(tag, self._approvers)))
