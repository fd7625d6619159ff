"""Whose votes a run waits for, as its summary records it so that people can find their approvals."""

from collections import Counter

from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.runs import keys
from cellmesh.executors.details import ApprovalWait
from cellmesh.journal.encryption import Keyring

MAX_ASKED = 16
"""Names and roles under which one run is indexed."""
MANY = "many"
"""Stands for more than that. Everybody's query looks at these runs."""


def tag(keyring: Keyring, approver: str) -> str:
    return keyed(keyring, keys.tag(approver)[:16])


def keyed(keyring: Keyring, hashed: str) -> str:
    """Under the lowest level, since any cell tells a person that a run asks them."""
    return keyring.tag(hashed)[:16]


class Approvers:
    def __init__(self) -> None:
        self.open: dict[int, list[str]] = {}
        self._approvers: Counter[str] = Counter()

    def add(self, wait: WaitRequest) -> None:
        if isinstance(wait.detail, ApprovalWait) and wait.id not in self.open:
            self.open[wait.id] = wait.detail.approvers
            self._approvers.update(wait.detail.approvers)

    def forget(self, id: int) -> None:
        for approver in self.open.pop(id, ()):
            self._approvers[approver] -= 1
            if not self._approvers[approver]:
                del self._approvers[approver]

    def asks(self, keyring: Keyring) -> tuple[str, ...]:
        if len(self._approvers) > MAX_ASKED:
            return (MANY,)
        return tuple(sorted(tag(keyring, each) for each in self._approvers))
