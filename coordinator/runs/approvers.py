"""Whose votes a run waits for, as its summary records it so that people can find their approvals."""

from collections import Counter

from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.runs import keys
from cellmesh.executors.details import ApprovalWait

MAX_ASKED = 16
"""Names and roles under which one run is indexed."""
MANY = "many"
"""Stands for more than that. Everybody's query looks at these runs."""


def tag(approver: str) -> str:
    return keys.tag(approver)[:16]


class Approvers:
    def __init__(self) -> None:
        self._open: dict[int, list[str]] = {}
        self._approvers: Counter[str] = Counter()

    def add(self, wait: WaitRequest) -> None:
        if isinstance(wait.detail, ApprovalWait) and wait.id not in self._open:
            self._open[wait.id] = wait.detail.approvers
            self._approvers.update(wait.detail.approvers)

    def forget(self, id: int) -> None:
        for approver in self._open.pop(id, ()):
            self._approvers[approver] -= 1
            if not self._approvers[approver]:
                del self._approvers[approver]

    def asks(self) -> tuple[str, ...]:
        if not self._approvers:
            return ()
        return (MANY,) if len(self._approvers) > MAX_ASKED else tuple(sorted(map(tag, self._approvers)))
