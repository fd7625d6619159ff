"""What a cell and a worker process say to each other. A frame is a length and one message in MessagePack."""

import math
from collections.abc import Callable, Iterator, Mapping
from threading import Event
from typing import Generic, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from cellmesh.dsl.values import MAX_BYTES, MAX_COMPUTED_BYTES, decode
from cellmesh.executors.functions.descriptions import Description
from cellmesh.executors.functions.failures import Failure
from cellmesh.executors.functions.pinning import Program
from cellmesh.executors.ports import Context, Note

MAX_FRAME = MAX_COMPUTED_BYTES + MAX_BYTES
READ_BYTES = 64 * 1024
_HEAD = 4

M = TypeVar("M")


class Facts(Struct, frozen=True, array_like=True, gc=False):
    """The fields of a `Context` that are data."""

    run: str
    node: str
    attempt: int
    cell: str
    effect_key: str
    tenant: str
    workflow: str
    clearance: str | None
    last_heartbeat: bytes = b"null"
    scratch: str = ""
    constant: bool = False
    traceparent: str | None = None

    def context(self, secrets: Mapping[str, str], cancelled: Event, send: Callable[[Note], None]) -> Context:
        fields = msgspec.structs.asdict(self) | {"last_heartbeat": decode(self.last_heartbeat)}
        return Context(**fields, secrets=secrets, cancelled=cancelled, send=send)


class Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Load(Message, frozen=True):
    """The cell's first message. The answer is `Ready` or `Unloadable`."""

    sources: list[bytes]
    secrets: dict[str, str]
    alone: bool
    """It will be given one call at a time."""
    program: Program | None = None
    """What an earlier worker read, to be loaded in place of the files."""


class Secrets(Message, frozen=True):
    """New values, for a worker that is ready."""

    values: dict[str, str]


class Begin(Message, frozen=True):
    id: int
    skill: str
    arguments: bytes
    facts: Facts


class Stop(Message, frozen=True):
    id: int


class Kill(Message, frozen=True):
    """Kill the processes of a call, and let it start no more. The answer is `Alive`."""

    id: int


class Close(Message, frozen=True):
    """Close the lifespans and exit."""


class Opening(Message, frozen=True):
    lifespan: str


class Ready(Message, frozen=True):
    skills: list[Description]
    program: Program | None = None
    """What it read, unless it was given that."""


class Unloadable(Message, frozen=True):
    error: str


class Noted(Message, frozen=True):
    id: int
    note: Note


class Unaware(Message, frozen=True):
    """An answer to `Stop`: the skill is sync and has never looked at `cancelled`."""

    id: int


class Alive(Message, frozen=True):
    """Neither the interpreter nor the event loop is blocked."""


class Ended(Message, frozen=True):
    id: int
    outcome: bytes | Failure | None
    """The result as JSON. None if it was stopped before it began."""
    retire: bool = False
    """The worker should be given no further call."""
    lingers: bool = False
    """Something that the call started may still be running. If that ends, `Ended` comes again."""
    seconds: float = math.inf
    """How long the call took, less most of its waiting if that can be told."""


ToWorker: TypeAlias = Load | Secrets | Begin | Stop | Kill | Close
ToCell: TypeAlias = Opening | Ready | Unloadable | Noted | Unaware | Alive | Ended


def framed(message: Message) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_HEAD) + data


class Frames(Generic[M]):
    """The messages in a stream of bytes."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[M]") -> None:
        self._decode, self._buffer = decoder.decode, bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        """Raises `ValueError` or `msgspec.DecodeError` for what is no frame."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEAD:
            if (end := _HEAD + int.from_bytes(buffer[:_HEAD])) > MAX_FRAME:
                raise ValueError("the frame is too long")
            if end > len(buffer):
                return
            frame = buffer[_HEAD:end]
            del buffer[:end]
            yield self._decode(frame)
