"""Writing a run's journal: each record becomes an entry that names the one before."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import cbor2
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.journal import private_details
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import (
    HASH_SIZE,
    SALT_SIZE,
    SIGNATURE_SIZE,
    Malformed,
    digest,
    encode_field,
    join_fields,
    plain,
)
from cellmesh.journal.entries import (
    ENDS_ATTEMPT,
    NAMES_COORDINATOR,
    NO_ENTRY,
    TAKES_INPUT,
    VERSION,
    Head,
    Intent,
)
from cellmesh.journal.frames import LENGTH_SIZE
from cellmesh.journal.keys import Label
from cellmesh.journal.records import Kind, Path, Record, Signed
from cellmesh.journal.segments import SPILL_HEADER_SIZE

SPILL_SIZE = 32 * 1024
"""Larger objects belong in the blob store."""

_SALTS_PER_DRAW = 32

_ENTRY_FRAME = LENGTH_SIZE + SIGNATURE_SIZE
_OBJECT_FRAME = HASH_SIZE + LENGTH_SIZE

_SEQ, _TIME = cbor2.dumps("seq"), cbor2.dumps("time")
_PREV, _INPUT, _OUTPUT = (encode_field(name, NO_ENTRY)[:-HASH_SIZE] for name in ("prev", "input", "output"))
"""What comes before the value."""


class Link(Struct, frozen=True, gc=False):
    seq: int
    hash: bytes
    signed: Signed
    """With an empty signature until its commit is signed."""
    objects: dict[bytes, bytes]
    """By hash, the objects that must be stored no later than the entry."""
    size: int
    """What it adds to a segment from which large objects are spilled, but for their differences."""


def _salts() -> Iterator[bytes]:
    while True:
        drawn = os.urandom(SALT_SIZE * _SALTS_PER_DRAW)
        for start in range(0, len(drawn), SALT_SIZE):
            yield drawn[start : start + SALT_SIZE]


@lru_cache(4096)
def _path(path: Path) -> bytes:
    return encode_field("path", path) if path else b""


@lru_cache(1024, typed=True)
def _repeated(kind: Kind, cell: str | None, attempt: int, outcome: str | None) -> tuple[bytes, ...]:
    """Fields that most entries share with many others. One that is absent is empty."""
    values = {"kind": kind.value, "cell": cell, "attempt": attempt or None, "outcome": outcome}
    return tuple(b"" if value is None else encode_field(name, value) for name, value in values.items())


class Chain:
    """One coordinator's part of a journal. Given a head, its first record must be a takeover.

    It signs what it is given. Whether the entries are in a lawful order is for a reader to judge.
    """

    def __init__(self, identity: Identity, run: str, epoch: int, head: Head | None = None) -> None:
        head = head or Head()
        self._identity = identity
        own = {
            "v": VERSION,
            "key": identity.id,
            "run": run,
            "mesh": identity.certificate.mesh,
            "epoch": epoch,
        }
        self._fields = tuple(map(encode_field, own, own.values()))
        self._details: dict[bytes, tuple[dict[str, Any], bytes]] = {}
        """The last of each kind, with its encoding. One step after another brings the very same object."""
        self._epoch = epoch
        self._began = head
        self._seq = head.seq
        self._hash = head.hash
        self._sealed = head.sealed
        self._intents = dict(head.intents)
        self._stored: set[bytes] = set()
        self._salts = _salts()
        self._latest = 0

    @property
    def head(self) -> Head:
        """It costs a copy of the open intents."""
        if self._seq == self._began.seq:
            return self._began
        return Head(self._seq, self._hash, self._epoch, self._sealed, dict(self._intents))

    @property
    def seq(self) -> int:
        return self._seq

    @property
    def latest(self) -> int:
        """The latest time in this coordinator's entries."""
        return self._latest

    def repeat_objects(self) -> None:
        """Store certificates again with the next entries that name them, for a reader that begins here."""
        self._stored.clear()

    def intent(self, path: Path) -> bytes:
        """The hash of the path's latest intent entry. KeyError once that attempt has ended."""
        return self._intents[path].hash

    def append(self, record: Record) -> Link:
        """An entry that is a commit by itself."""
        link = self.link(record)
        return replace(link, signed=self.sign([link])[0])

    def sign(self, commit: Sequence[Link]) -> list[Signed]:
        """One signature, of the last entry, covers those before it through their hashes."""
        signature = self._identity.key.sign(Label.ENTRY, commit[-1].signed[0])
        return [(link.signed[0], signature) for link in commit]

    def link(self, record: Record, after: bytes | None = None) -> Link:
        """Raises `Malformed`, and changes nothing, for a record that cannot be a valid entry."""
        kind = record.kind
        latest = self._latest if 0 < record.time <= self._latest else self._checked_time(record.time)
        objects: dict[bytes, bytes] = {}
        payload_hash = None
        if record.payload is not None:
            salt = next(self._salts) if record.salt is None else record.salt
            if len(salt) != SALT_SIZE:
                raise Malformed(f"a salt has {SALT_SIZE} bytes, not {len(salt)}")
            salted = salt + record.payload
            if kind in private_details.FIELDS and (private := private_details.suffix(kind, record.detail)):
                salted += private
                record = replace(record, detail=private_details.public(kind, record.detail))
            payload_hash = digest(salted)
            objects[payload_hash] = salted
        pinned = [digest(data) for data in record.objects] if record.objects else []

        intent = self._intents.get(record.path)
        if intent is not None and intent.attempt != record.attempt:
            intent = None
        if kind in TAKES_INPUT:
            body = self._encode(record, payload_hash, None, pinned, after)
        else:
            body = self._encode(record, intent.input_hash if intent else None, payload_hash, pinned, after)

        if pinned or not self._stored:
            objects.update(self._not_yet_stored(pinned, record.objects))
        self._seq += 1
        self._latest = latest
        self._hash = digest(body)
        self._sealed = kind is Kind.SEAL
        if kind is Kind.INTENT:
            self._intents[record.path] = Intent(self._hash, record.attempt, payload_hash)
        elif intent is not None and kind in ENDS_ATTEMPT:
            del self._intents[record.path]
        size = _ENTRY_FRAME + len(body)
        for data in objects.values():
            size += _OBJECT_FRAME + (len(data) if len(data) <= SPILL_SIZE else SPILL_HEADER_SIZE)
        return Link(self._seq, self._hash, (body, b""), objects, size)

    def _checked_time(self, time: int) -> int:
        """The latest time, once an entry has this one."""
        if time < 0:
            raise Malformed(f"the time {time} is before 1970: check the clock")
        if not self._identity.certificate.valid_at(latest := max(self._latest, time)):
            raise Malformed(
                f"the certificate of {self._identity.name!r} is not valid at time {latest}: "
                "check the clock, or enrol the cell again"
            )
        return latest

    def _not_yet_stored(self, hashes: list[bytes], objects: tuple[bytes, ...]) -> dict[bytes, bytes]:
        named = [(self._identity.id, self._identity.certificate_bytes), *zip(hashes, objects, strict=True)]
        new = {address: data for address, data in named if address not in self._stored}
        self._stored.update(new)
        return new

    def _encode(
        self,
        record: Record,
        input_hash: bytes | None,
        output_hash: bytes | None,
        pinned: list[bytes],
        after: bytes | None,
    ) -> bytes:
        version, key, run, mesh, epoch = self._fields
        kind, cell, attempt, outcome = _repeated(record.kind, record.cell, record.attempt, record.outcome)
        detail = b""
        if record.detail is not None:
            if (last := self._details.get(kind)) is None or last[0] is not record.detail:
                last = self._details[kind] = record.detail, encode_field("detail", plain(record.detail))
            detail = last[1]
        # Keys are in deterministic order: shorter first, then by bytes.
        fields = (
            version,
            key,
            run,
            _SEQ + cbor2.dumps(self._seq + 1),
            cell,
            kind,
            mesh,
            _path(record.path),
            _PREV + self._hash,
            _TIME + cbor2.dumps(record.time),
            b"" if after is None else encode_field("after", after),
            epoch,
            b"" if input_hash is None else _INPUT + input_hash,
            b"" if record.proof is None else encode_field("proof", record.proof),
            detail,
            b"" if output_hash is None else _OUTPUT + output_hash,
            attempt,
            encode_field("objects", pinned) if pinned else b"",
            outcome,
            encode_field("coordinator", self._identity.name) if record.kind in NAMES_COORDINATOR else b"",
        )
        return join_fields(fields)
