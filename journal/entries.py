"""The body of an entry, and the state that links one entry to the next."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from cellmesh.journal import encoding
from cellmesh.journal.encoding import HASH_SIZE, Count, Hash, Signature
from cellmesh.journal.format1 import renamed_kind
from cellmesh.journal.records import Kind, Path

VERSION = 1
NO_ENTRY = bytes(HASH_SIZE)
"""The previous hash of entry 0."""

TAKES_INPUT = frozenset({Kind.START, Kind.INTENT})
NAMES_COORDINATOR = frozenset({Kind.START, Kind.TAKEOVER})
ENDS_ATTEMPT = frozenset({Kind.COMPLETED, Kind.FAILED})


class Body(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    v: int
    mesh: str
    run: str
    seq: Count
    prev: Hash
    epoch: Count
    key: Hash
    time: Count
    kind: Kind
    path: Path = ()
    attempt: Count = 0
    cell: str | None = None
    outcome: str | None = None
    detail: dict[str, Any] | None = None
    input_hash: Hash | None = field(default=None, name="input")
    output_hash: Hash | None = field(default=None, name="output")
    proof: tuple[bytes, Signature] | None = None
    objects: tuple[Hash, ...] = ()
    coordinator: str | None = None
    after: Hash | None = None
    """In a seal, the hash of the ledger's latest attestation, which shows that the seal was signed later."""

    @property
    def payload_hash(self) -> bytes | None:
        """The entry's own payload, as against an input that it only repeats."""
        return self.input_hash if self.kind in TAKES_INPUT else self.output_hash


def decode(body: bytes) -> Body:
    """Read a body strictly, but verify nothing. Raises `Malformed`."""
    read = encoding.decode(body, Body, version=VERSION)
    kind = renamed_kind(read.kind, read.path, read.outcome)
    return read if kind is None else replace(read, kind=kind, outcome=None)


class Intent(Struct, frozen=True, gc=False):
    """An attempt that has begun and not ended."""

    hash: bytes
    attempt: int
    input_hash: bytes | None


class Head(Struct, frozen=True):
    """The end of a chain: all that a new coordinator needs to continue it."""

    seq: int = -1
    """Of the last entry."""
    hash: bytes = NO_ENTRY
    epoch: int = 0
    sealed: bool = False
    intents: dict[Path, Intent] = {}
