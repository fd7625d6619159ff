"""What an effect is given by its cell, and how it says that it failed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Protocol, TypeAlias

from msgspec import Struct

from cellmesh.dsl.values import Json, encode, plain
from cellmesh.executors.usage import Spent, TurnBudget

if TYPE_CHECKING:
    from cellmesh.executors.machine import Effect

MAX_HEARTBEAT_BYTES = 16 * 1024


class Transient(Exception):
    """The step failed and trying again may help. Any other exception of a skill counts as this."""

    def __init__(self, message: str = "", *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds to wait at least."""


class Rejected(Exception):
    """The step failed and trying again would not help."""


class Uncertain(Exception):
    """The effect may have happened. It is tried again only under `on_crash: rerun`."""


class Denied(Exception):
    """Policy forbids the effect, which was not started. The outcome is `refused`."""


class Misplaced(Exception):
    """A provider's word that the effect was not started, and needs another cell. It is placed again."""


class Output(Struct, frozen=True, tag=True, array_like=True):
    """Text for the attempt's log. It need not be a whole line, and is not masked yet."""

    source: str
    """`stdout`, `stderr`, `traceback`, or the level of a log record in lower case. `handler` is what a
    logging handler wrote of such a record: it is shown at a terminal, and not kept."""
    text: str


class Heartbeat(Struct, frozen=True, tag=True, array_like=True):
    details: bytes | None
    """JSON. None leaves the earlier details as they are."""


class FolderUsed(Struct, frozen=True, tag=True, array_like=True):
    """The attempt's folder exists, so the cell must remove it."""


class ReplyText(Struct, frozen=True, tag=True, array_like=True):
    """The next of what a model is writing. It is not checked for secrets yet."""

    text: str


class Used(Struct, frozen=True, tag=True, array_like=True):
    """For the attempt's report, however that ends."""

    spent: Spent


Note: TypeAlias = Output | Heartbeat | FolderUsed | ReplyText | Used
"""What a running attempt tells its cell. Notes arrive in order, and before the attempt's result."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """The attempt that an effect belongs to."""

    run: str
    node: str
    attempt: int
    cell: str
    effect_key: str
    """The same for every attempt of a step. Give it to the other side as an idempotency key."""
    tenant: str
    workflow: str
    clearance: str | None
    """The level that the step needs, by its own placement and the data that it reads."""
    secrets: Mapping[str, str] = field(repr=False)
    cancelled: Event = field(repr=False)
    """Set when the attempt should stop. A sync skill polls it or waits on it; an async one is cancelled."""
    last_heartbeat: Json = field(default=None, repr=False)
    """The latest details that an earlier attempt of this step gave to `heartbeat`, on any cell."""
    scratch: str = field(default="", repr=False)
    """The path of `folder`, which may not exist yet."""
    constant: bool = field(default=False, repr=False)
    """The node's `input` holds no expression, so it carries none of the run's data."""
    traceparent: str | None = field(default=None, repr=False)
    """The W3C trace context of the attempt's span, if tracing is on. Send it as the header of that name."""
    budget: TurnBudget | None = field(default=None, repr=False)
    """What a model's turn may use."""
    send: Callable[[Note], None] = field(default=lambda note: None, repr=False)
    """Safe to call from any thread."""

    def heartbeat(self, details: Json = None) -> None:
        """Say that the attempt is alive and, with `details`, how far it has got. It does not wait."""
        data = None if details is None else encode(plain(details))
        if data is not None and len(data) > MAX_HEARTBEAT_BYTES:
            raise Rejected(
                f"the details of a heartbeat are {len(data):,} bytes as JSON, past the limit of "
                f"{MAX_HEARTBEAT_BYTES:,}: give a position, and keep the data elsewhere"
            )
        self.send(Heartbeat(data))

    @property
    def folder(self) -> Path:
        """A private folder on the cell's disk, which is removed when the attempt ends."""
        self.send(FolderUsed())
        folder = Path(self.scratch)
        for each in (folder.parent, folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        return folder


class Provider(Protocol):
    """Performs the effects of one kind on a cell."""

    def offers(self) -> Collection[str]:
        """The names that it serves. `SERVER.*` stands for every name that starts with `SERVER.`."""

    async def perform(self, effect: "Effect", arguments: Json, context: Context) -> object:
        """The worker checks that the result is JSON and holds no secret, and masks secrets in errors."""

    async def close(self) -> None: ...


class CatalogKind(StrEnum):
    WORKFLOWS = "workflows"
    SKILLS = "skills"
    TOOLS = "tools"
    MODELS = "models"
    CELLS = "cells"
    DATA = "data"


class Cipher(Protocol):
    def encrypt(self, name: str, data: bytes) -> bytes: ...

    async def decrypt(self, name: str, data: bytes) -> bytes:
        """What any run's cipher has encrypted under this name. Raises `Malformed` if its key has gone."""


class Host(Protocol):
    """What tools, models and services need of their cell."""

    async def service_folder(self) -> Path:
        """Where the mesh's built-in database and bucket are. Raises `Misplaced` if not on this cell."""

    async def cipher(self, run: str) -> Cipher:
        """For what a service keeps of a run outside the store. Erasing or deleting the run destroys it."""

    @property
    def store_file(self) -> Path | None:
        """The store's SQLite file, which no statement may open."""

    @property
    def secrets(self) -> Mapping[str, str]: ...

    @property
    def levels(self) -> Sequence[str]:
        """The mesh's clearance levels, lowest first."""

    async def send(self, tenant: str, agent: str, message: Json, message_id: str, context: Context) -> None:
        """Add to an inbox, at the step's level. A repeated id is dropped, or with another body `Rejected`."""

    async def catalog(self, context: Context, kind: CatalogKind) -> list[Json]:
        """The tenant's workflows up to the step's level, or what the live cells have. Each has a `name`."""

    def sign(self, data: bytes) -> tuple[str, bytes]:
        """The id of the cell's key and its signature, under a label that nothing else is signed with."""

    async def verify(self, key: str, data: bytes, signature: bytes) -> bool:
        """Whether `sign` gave this, on any cell whose key the mesh trusts."""
