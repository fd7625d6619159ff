"""The type of the detail of each kind of record. On the wire a detail is a map."""

from enum import StrEnum
from typing import Annotated, Any, Protocol, TypeVar, assert_never

import msgspec
from msgspec import Meta, Struct

from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.code import Code
from cellmesh.executors.details import ChildDetail, VoteDetail, WaitDetail
from cellmesh.executors.machine import Declined, Fault
from cellmesh.executors.usage import Spent
from cellmesh.journal.records import Kind

MAX_RETRY_AFTER = 24 * 3600 * 1000

_T = TypeVar("_T")


class Detail(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """With no field, that of a kind which has none."""


class Actor(Detail, frozen=True):
    """Who sent a record from outside, as far as that is known."""

    by: str | None = None
    caller: str | None = None
    user: str | None = None
    """With neither, the login name of a process that held the store."""


class AttemptDetail(Detail, frozen=True):
    """Of an attempt's entries. `mock` or `reused` says that a substitute answered it."""

    mock: bool = False
    reused: str | None = None
    """The run whose result it is."""
    code: Code | None = None
    """In the report of a cell that called a skill."""
    usage: Spent | None = None
    """In the report of a cell that asked a model."""

    @property
    def substitute(self) -> str | None:
        return "mock" if self.mock else "reused" if self.reused else None


class ExecutingDetail(AttemptDetail, frozen=True):
    """For an effect the ladder's reasons come with it, which are for people and are not checked."""

    lease: int = 0
    built_in: bool = False
    """The cell serves the effect from the mesh's built-in database or bucket."""


class FailedDetail(AttemptDetail, frozen=True, kw_only=True):
    fault: Fault
    retry_after: Annotated[int, Meta(ge=0, le=MAX_RETRY_AFTER)] = 0
    unreported: bool = False
    """The coordinator's word: the cell that had the attempt sent no receipt."""


class TimerKind(StrEnum):
    DELAY = "delay"
    BACKOFF = "backoff"
    TIMEOUT = "timeout"
    SLEEP = "sleep"
    REMIND = "remind"
    YIELD = "yield"
    """No deadline: the coordinator lets the loops and fan-outs go on that have yielded."""


class TimerDetail(Detail, frozen=True):
    kind: TimerKind = msgspec.field(name="for")


class MessageDetail(Actor, frozen=True):
    id: str | None = None
    """Of a message from an inbox."""


class ChildNews(Actor, frozen=True):
    """Of what a child tells its parent: variables, its ending, and that a remote child runs or is silent.

    A `variable` entry from a client has only its actor.
    """

    run: str | None = None
    seal: bytes | None = None
    remote: str | None = None
    remote_run: str | None = None
    mesh: str | None = None
    sequence: int = 0


class PauseDetail(Actor, frozen=True):
    switches: int | None = None
    """From a parent: how often it has been paused or resumed. A parent may repeat itself, and its mail may
    arrive out of order, so a child obeys only a number that is new to it."""


class MigrationDetail(Actor, frozen=True, kw_only=True):
    workflow: str
    digest: bytes
    published: bool = False
    """These three are as in a start, and take the place of the run's."""
    previous: bytes
    """The digest of the document that the run leaves."""


class Detailed(Protocol):
    """A record, an entry or the body of one."""

    @property
    def kind(self) -> Kind: ...

    @property
    def detail(self) -> dict[str, Any] | None: ...


def read(record: Detailed, shape: type[_T]) -> _T:
    """Raises `Declined` for a detail that does not fit."""
    try:
        return msgspec.convert(record.detail or {}, shape, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise Declined(f"the detail of the {record.kind} entry is malformed: {error}") from None


def written(detail: Struct) -> dict[str, Any] | None:
    fields: dict[str, Any] = msgspec.to_builtins(detail, builtin_types=(bytes,))
    return fields or None


def shape_of(record: Detailed) -> Any:  # noqa: C901
    """The type that `read` takes for this record."""
    match record.kind:
        case Kind.START:
            return Origin
        case Kind.INTENT | Kind.SKIPPED | Kind.FAULTED | Kind.HELD | Kind.TAKEOVER | Kind.SEAL | Kind.ZONE:
            return Detail
        case Kind.EXECUTING:
            return ExecutingDetail
        case Kind.COMPLETED:
            return AttemptDetail
        case Kind.FAILED:
            return FailedDetail
        case Kind.TIMER:
            return TimerDetail
        case Kind.WAITING:
            return ChildNews if "remote" in (record.detail or {}) else WaitDetail
        case Kind.VOTE:
            return VoteDetail
        case Kind.MESSAGE:
            return MessageDetail
        case Kind.CHILD:
            return ChildDetail
        case Kind.CHILD_ENDED | Kind.VARIABLE:
            return ChildNews
        case Kind.PAUSE | Kind.RESUME:
            return PauseDetail
        case Kind.MIGRATE:
            return MigrationDetail
        case Kind.OPERATOR | Kind.SUBSTITUTES | Kind.CANCEL:
            return Actor
        case _:
            assert_never(record.kind)
