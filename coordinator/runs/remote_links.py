"""What the store keeps about each child on another mesh, so that its parent can park."""

import os
from enum import StrEnum
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta, Struct

from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.remote_children import SILENT, Parting
from cellmesh.coordinator.runs import keys
from cellmesh.dsl.values import Json, encode
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.records import Kind, Path, Record
from cellmesh.journal.store.contract import Delete, Put, Store, StoreError, Write
from cellmesh.placement.ladder import Requirements

LINKS = "link/"
_BY_RUN = "linked/"
MAX_HOPS = 16
"""Meshes that a chain of parents and children may cross. It ends workflows that start each other."""

RunId = Annotated[str, Meta(pattern=f"^{RUN_ID.pattern}$", max_length=26)]
Sequence = Annotated[int, Meta(ge=0, le=2**53)]


class Silent(Exception):
    """The remote gave no usable answer. The call may have had its effect."""


class Absent(Silent):
    """The remote answers, but not for this run."""


class Refusal(Exception):
    """The child cannot be started, and trying again would not change that."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        super().__init__(cause)
        self.field = field


class Standing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far a run is, for a parent on another mesh."""

    run: RunId
    status: Status
    sequence: Sequence
    """Grows with each change that its caller asked to be told of."""
    variables: dict[str, Json] | None = None
    """Those that its caller chose. Null if they are not given here."""
    mesh: Annotated[str, Meta(max_length=255)] | None = None
    seal: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)] | None = None
    """The hash of its last entry, once it has ended."""
    output: Json = None
    error: str | None = None


class Want(StrEnum):
    START = "start"
    """The parent's coordinator is calling."""
    FOLLOW = "follow"
    HOLD = "hold"
    """An incident is open, so the child is left alone."""
    CANCEL = "cancel"
    ORPHAN = "orphan"
    """To be cancelled, though no step waits for it any more."""


class Link(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The parent's coordinator says what is wanted. A sweep does it, and answers by mail."""

    format: Literal[1]
    id: str
    """The `run` of the `child` entry."""
    parent: str
    path: Path
    attempt: int
    tenant: str
    remote: str
    workflow: str
    key: str
    want: Want
    since: int
    """When that became wanted."""
    remote_run: str | None = None
    variables: tuple[str, ...] = ()
    status: Status | None = None
    sequence: int = 0
    values: str | None = None
    """A keyed hash of the variables that the parent was last sent."""
    silences: int = 0
    polled: int = 0
    level: str | None = None
    """Of the parent."""

    def attached(self, time: int) -> Record:
        return self._record(Kind.WAITING, time, None, {"for": "child"}, None)

    def silent(self, time: int, cause: str) -> Record:
        return self._record(Kind.WAITING, time, SILENT, {"for": "child"}, {"error": cause})

    def parted(self, time: int, how: Parting, cause: str) -> Record:
        return self._record(Kind.CHILD_ENDED, time, how.value, {}, {"error": cause})

    def ended(self, time: int, standing: Standing) -> Record:
        detail = {"mesh": standing.mesh, "seal": bytes.fromhex(standing.seal or "")}
        ending = Ending(standing.output, standing.error)
        return self._record(Kind.CHILD_ENDED, time, standing.status.value, detail, ending)

    def hearing(self, keyring: Keyring, time: int, standing: Standing) -> tuple["Link", list[Record]]:
        """The link once it has this news, and a record if a variable that the step names has changed."""
        if standing.sequence < self.sequence:
            return self, []
        link = msgspec.structs.replace(self, remote_run=standing.run, status=standing.status)
        if standing.sequence == self.sequence or (self.variables and standing.variables is None):
            return link, []
        given = standing.variables or {}
        values = {name: given[name] for name in self.variables if name in given}
        hashed = keyring.fingerprint(keys.tag(self.id, values), self.level)
        link = msgspec.structs.replace(link, sequence=standing.sequence, values=hashed)
        if not values or link.values == self.values:
            return link, []
        return link, [link._record(Kind.VARIABLE, time, None, {"sequence": standing.sequence}, values)]

    def _record(
        self, kind: Kind, time: int, outcome: str | None, more: dict[str, Any], payload: Json
    ) -> Record:
        detail = {"run": self.id, "remote": self.remote, **more}
        if self.remote_run is not None:
            detail["remote_run"] = self.remote_run
        salt = os.urandom(SALT_SIZE)
        return Record(kind, time, self.path, self.attempt, outcome, None, detail, encode(payload), salt)


class Launch(Struct, frozen=True, kw_only=True):
    """What a start call needs besides the link."""

    input: Json
    need: Requirements
    """Of whatever is given the input."""
    label: str | None
    correlation: str | None
    initiator: str | None
    rerun_by: tuple[str, ...] = ()
    notify_status: bool
    hops: int
    traceparent: str


class Remotes(Protocol):
    """The other meshes, as a cell supplies them."""

    @property
    def poll_seconds(self) -> float: ...

    @property
    def silences(self) -> int:
        """Calls in a row that may go unanswered before there is an incident."""

    async def choose(self, tenant: str, asked: str) -> str:
        """The name of the remote that a document asks for. Raises `Refusal`."""

    async def start(self, link: Link, launch: Launch) -> Standing:
        """Safe to repeat. Raises `Refusal` or `Silent`."""


def key(launch: str) -> str:
    return LINKS + launch


def decode(data: bytes) -> Link:
    try:
        return msgspec.json.decode(data, type=Link)
    except ValueError as error:
        raise StoreError(
            f"the record of a remote child is damaged, or from a newer cellmesh: {error}"
        ) from None


async def read(store: Store, launch: str) -> tuple[Link, int] | None:
    """With the revision of its last change."""
    item = await store.get(key(launch))
    return None if item is None else (decode(item.value), item.modified)


async def find(store: Store, tenant: str, remote: str, run: str) -> tuple[Link, int] | None:
    item = await store.get(_by_run(tenant, remote, run))
    return None if item is None else await read(store, item.value.decode())


def keep(link: Link) -> list[Write]:
    writes: list[Write] = [Put(key(link.id), msgspec.json.encode(link))]
    if link.remote_run is not None:
        writes.append(Put(_by_run(link.tenant, link.remote, link.remote_run), link.id.encode()))
    return writes


def drop(link: Link) -> list[Write]:
    return [Delete(write.key) for write in keep(link) if isinstance(write, Put)]


def wanting(link: Link, want: Want, time: int) -> Link:
    return msgspec.structs.replace(link, want=want, since=time, silences=0, polled=0)


def _by_run(tenant: str, remote: str, run: str) -> str:
    return _BY_RUN + keys.tag(tenant, remote, run)
