"""What happened in a run, before it is chained and signed as an entry."""

from enum import StrEnum
from typing import Any, TypeAlias

from msgspec import Struct

Path: TypeAlias = tuple[tuple[str, int | None], ...]
"""(node, pass or item) pairs from the top of the workflow down to a step. Empty for the run itself."""

Signed: TypeAlias = tuple[bytes, bytes]
"""(body, signature): the form of every signed object."""


class Kind(StrEnum):
    START = "start"
    INTENT = "intent"
    EXECUTING = "executing"
    COMPLETED = "completed"
    FAILED = "failed"
    SKIPPED = "skipped"
    FAULTED = "faulted"
    """A step's `set`, or the `when` of one of its edges, failed after the step had ended."""
    TIMER = "timer"
    WAITING = "waiting"
    VOTE = "vote"
    MESSAGE = "message"
    CHILD = "child"
    CHILD_ENDED = "child_ended"
    HELD = "held"
    OPERATOR = "operator"
    """What an operator decided about an incident."""
    PAUSE = "pause"
    RESUME = "resume"
    SUBSTITUTES = "substitutes"
    """The mocks of a mocked run, or the results that a rerun may reuse."""
    MIGRATE = "migrate"
    """The run follows another document from here on, which the entry pins."""
    ZONE = "zone"
    """The rules of a time zone, by which the run computes from here on."""
    VARIABLE = "variable"
    CANCEL = "cancel"
    TAKEOVER = "takeover"
    SEAL = "seal"


class Record(Struct, frozen=True, gc=False):
    kind: Kind
    time: int
    """Milliseconds since 1970."""
    path: Path = ()
    attempt: int = 0
    outcome: str | None = None
    cell: str | None = None
    """Where a step's effect ran. None for a control step, whose entry names the coordinator."""
    detail: dict[str, Any] | None = None
    """Small facts that stay in the entry's body: text, integers, booleans, bytes, lists and maps."""
    payload: bytes | None = None
    """JSON that is kept beside the chain: the input of `start` and `intent`, the output of the rest."""
    salt: bytes | None = None
    """Given when someone else has already hashed the payload. Otherwise the chain draws one."""
    proof: Signed | None = None
    """The receipt of another cell, or the vote of a person."""
    objects: tuple[bytes, ...] = ()
    """What the entry pins by hash and a bundle must carry: documents, certificates, placement inputs."""


def path_text(path: Path) -> str:
    """For people. Not unique, since an id may hold `/` or `[`: never use it as a key."""
    return "/".join(node if index is None else f"{node}[{index}]" for node, index in path)
