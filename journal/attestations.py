"""What timestamp authorities and witnesses have said of the ledger, as it is stored and exported."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from cellmesh.journal.encoding import Count, Hash, decode, encode

VERSION = 1
MAX_AUTHORITIES = 4
MAX_WITNESSES = 16
MAX_STATEMENTS = MAX_AUTHORITIES + MAX_WITNESSES
MAX_ATTESTATION_SIZE = 96 * 1024


class Statement(NamedTuple):
    """One outside party's, on the checkpoint of this size and root."""

    kind: Literal["timestamp", "cosignature"]
    source: str
    """Tells the parties apart, and proves nothing."""
    size: Count
    root: Hash
    data: bytes
    """An RFC 3161 response, or a cosignature with its key id."""


class _Attestation(Struct, frozen=True, forbid_unknown_fields=True):
    v: int
    statements: Annotated[tuple[Statement, ...], Meta(max_length=MAX_STATEMENTS)]


def attestation(statements: Iterable[Statement]) -> bytes:
    """The latest statement of each party. Nobody can know its hash before they have made them."""
    return encode({"v": VERSION, "statements": list(statements)})


def statements_of(data: bytes) -> tuple[Statement, ...]:
    """Raises `Malformed`."""
    return decode(data, _Attestation, version=VERSION, limit=MAX_ATTESTATION_SIZE).statements
