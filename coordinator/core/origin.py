"""What entry 0 says about a run, and what its seal says."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.accounts import Spend
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.model import Placement, Workflow
from cellmesh.dsl.values import MAX_BYTES, Json, computed_limit, encode
from cellmesh.executors.details import Allowance
from cellmesh.executors.usage import ModelUsage
from cellmesh.journal.records import Kind, Path, Record

DEFAULT_TENANT = "default"


class Status(StrEnum):
    """How a run stands. Each member equals its text, such as "completed"."""

    RUNNING = "running"
    WAITING = "waiting"
    HELD = "held"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    REFUSED = "refused"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        """Whether the run has ended."""
        return self not in _LIVE


_LIVE = frozenset({Status.RUNNING, Status.WAITING, Status.HELD, Status.PAUSED})


class Queued(StrEnum):
    """What a run was sent while it waited in an admission queue. It takes that before any step begins."""

    ORDERS = "orders"
    """Variables or pauses. Its steps begin with its first `yield` timer."""
    CANCEL = "cancel"
    """None of its graph ever begins."""


class Parent(Struct, frozen=True, omit_defaults=True):
    """The step that started a child run, and what it wants to hear from it."""

    run: str
    path: Path
    attempt: int
    live_variables: tuple[str, ...] = ()


class Rerun(Struct, frozen=True, omit_defaults=True):
    """The run whose results are reused, and the node from which they are not."""

    run: str
    node: str | None = None


class Origin(Struct, frozen=True, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """The detail of a `start` entry. The entry pins the documents too, as its objects.

    A field may change what a run does, as `mock` does, so a cell must refuse one that it does not know.
    """

    workflow: str
    digest: bytes
    format: Format = FORMAT
    """The rules that the run follows. A child follows those of its parent."""
    tenant: str = DEFAULT_TENANT
    caller: str | None = None
    initiator: str | None = None
    rerun_by: tuple[str, ...] = ()
    """The people who reran it, or a run that it is a rerun of. They count as initiators too."""
    published: bool = False
    parent: Parent | None = None
    key_scope: str | None = None
    """What a child's effect keys are made from in place of its id, which holds the time of its launch.

    A parent that is restored from a backup and launches it again so gives it the same keys.
    """
    inherited: Placement | None = None
    """The placement that a child takes over from its parent."""
    budget: Allowance | None = None
    """What a child may use of its parent's budgets."""
    label: str | None = None
    correlation: str | None = None
    start_key: str | None = None
    """The store key, a hash, that makes its start idempotent. A restored store gets it back from here."""
    mock: bool = False
    rerun: Rerun | None = None
    """A child has the same two as its parent. With either, the second entry holds the substitutes."""
    moved_clock: bool = False
    """A test set the times of its entries."""
    queued: Queued | None = None

    @property
    def is_test(self) -> bool:
        return self.mock or self.moved_clock

    @staticmethod
    def of(start: Record) -> "Origin":
        return msgspec.convert({"format": 1, **(start.detail or {})}, Origin)

    def start(self, workflow: Workflow, given: Json, time: int, salt: bytes) -> Record:
        """The salt is also the run's secret, from which its handles come."""
        detail: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,))
        detail["format"] = self.format
        sources = tuple(member.source for member in workflow.family().values())
        payload = encode(given, computed_limit(self.format) if self.parent else MAX_BYTES)
        return Record(Kind.START, time, detail=detail, payload=payload, salt=salt, objects=sources)


class Compensation(Struct, frozen=True):
    """One that is to run if the run, or a run above it, does not complete."""

    workflow: str
    """The digest, in hex, of the workflow that holds the compensating node."""
    address: tuple[str, ...]
    path: Path
    names: dict[str, Json]


class Tolerated(Struct, frozen=True):
    """A failure that the run went on from with no edge for it: a join absorbed it, or a node tolerated it."""

    node: str
    outcome: str
    error: str


class Ending(Struct, frozen=True, omit_defaults=True):
    """The payload of a seal."""

    output: Json = None
    error: str | None = None
    tokens: int = 0
    compensations: tuple[Compensation, ...] = msgspec.field(default=(), name="debts")
    """A completed child is sealed, so it leaves its compensations to its parent."""
    acted: bool = False
    """A completed child of a rerun did not reuse everything, so its parent has something new to undo."""
    tolerated: tuple[Tolerated, ...] = ()
    """The first of them, with those of its children."""
    tolerated_count: int = 0
    error_types: tuple[str, ...] = ()
    """Of the failure that ended a child, which become those of its step."""
    usage: dict[str, ModelUsage] = {}
    unreported: Spend | None = None
    """What its budget was charged for attempts that were lost, which have no usage."""
