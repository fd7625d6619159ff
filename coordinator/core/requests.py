"""What a run needs from outside: an effect, a vote or message, a child's ending, an operator, the time.

These are read-only views of the core's private state. A request keeps its `id` for as long as it lasts.
"""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import TimerDetail, TimerKind
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.model import Node, Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.details import ChildDetail, WaitDetail
from cellmesh.executors.machine import Effect, Result, Subscription
from cellmesh.executors.usage import TurnBudget
from cellmesh.journal.records import Kind, Path, Record


class _Request(Struct, frozen=True, gc=False):
    id: int
    path: Path
    attempt: int


class Placed(Struct, frozen=True, gc=False):
    """Where an attempt was placed, from its `executing` record."""

    cell: str
    lease: int
    time: int = 0


class Supervision(Struct, frozen=True, gc=False, omit_defaults=True):
    """How the cell that runs an attempt must watch it, and end it."""

    timeout: int | None = None
    heartbeat: int | None = None
    """Milliseconds, from when the effect begins: for all of it, and from one heartbeat to the next."""
    alone: bool = False
    """It must not share a worker process with another attempt."""
    retried: bool = False
    """If it times out, the step may be tried again."""
    followed: bool = False
    """However it is stopped, a compensation or a retry of a node around it may follow."""
    budget: TurnBudget | None = None
    """Not among a turn's arguments, which are the same for all its attempts."""


class EffectRequest(_Request, frozen=True):
    node: Node
    effect: Effect
    arguments: bytes
    placed: Placed | None
    stopping: bool
    supervision: Supervision
    """Known once it is placed."""
    inherited_key: str | None = None


class WaitRequest(_Request, frozen=True):
    detail: WaitDetail
    shown: Json
    subscription: Subscription | None
    deadline: int | None


class ChildRequest(_Request, frozen=True):
    node: Node
    plan: Plan
    """Both as they were at the launch, whatever the run has migrated to since."""
    workflow: Workflow
    input: Json
    detail: ChildDetail
    stopping: bool
    since: int
    """The parent's pauses and resumes up to this number are no concern of the child."""
    key_scope: str


class RemoteChildRequest(_Request, frozen=True):
    """`detail.run` is only a name for the launch: the other mesh chooses the child's id."""

    node: Node
    input: Json
    detail: ChildDetail
    stopping: bool
    remote: str | None
    """Known once it has been called. The document may only ask for the default."""
    remote_run: str | None
    heard: int
    """The sequence of the last variables that were taken."""
    held: bool
    """The remote is silent, and an incident stands at its path."""


class Action(StrEnum):
    RETRY = "retry"
    SUPPLY = "supply"
    SKIP = "skip"
    CANCEL_BRANCH = "cancel_branch"
    FAIL = "fail"


class Incident(_Request, frozen=True):
    cause: Result
    actions: tuple[Action, ...]


Request: TypeAlias = EffectRequest | WaitRequest | ChildRequest | RemoteChildRequest | Incident


class Timer(Struct, frozen=True, order=True, gc=False):
    deadline: int
    order: int
    path: Path
    kind: TimerKind
    frame: int
    attempt: int = 0
    """Of a backoff, the attempt that failed."""

    def record(self, time: int) -> Record:
        return Record(Kind.TIMER, time, self.path, detail=details.written(TimerDetail(kind=self.kind)))


class Batch(Struct, frozen=True, gc=False):
    """What the core has decided since the last batch. Make the records durable before acting on the rest."""

    records: list[Record]
    requests: list[tuple[int, Request | None]]
    """By id and in order, those that appeared or changed, and None for those that are over."""


def remote_child_text(detail: ChildDetail, remote: str | None, remote_run: str | None) -> str:
    where = f"the remote {remote or detail.remote!r}"
    return (
        f"the start of {detail.workflow!r} on {where}"
        if remote_run is None
        else f"the run {remote_run} on {where}"
    )
