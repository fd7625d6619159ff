"""Writing a run's journal: each record becomes an entry that names the one before."""

import os
import struct
from functools import lru_cache
from hashlib import sha256
from itertools import chain, repeat
from typing import Any, TypeAlias

from cbor2 import dumps
from msgspec import Struct

from cellmesh.journal import private_details
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import (
    HASH_SIZE,
    MAX_BODY_SIZE,
    SALT_SIZE,
    Malformed,
    check_size,
    digest,
    encode_field,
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
from cellmesh.journal.records import Kind, Path, Record
from cellmesh.journal.segments import SPILL_HEADER_SIZE

SPILL_SIZE = 32 * 1024
"""Larger objects belong in the blob store."""
KEPT_DETAILS = 1024
KEPT_DETAIL_SIZE = 256

_SALTS = struct.Struct(f"{SALT_SIZE}s" * 32)
_OBJECT_FRAME = HASH_SIZE + LENGTH_SIZE
_MAPS = [(0xA0 + fields).to_bytes() for fields in range(20, 0, -1)]
"""The first byte of a body, by how many of its 20 fields are absent."""
_ABSENT = b"", b"", b"", b""
_SEQ, _TIME = dumps("seq"), dumps("time")
_PREV, _INPUT, _OUTPUT = (encode_field(name, NO_ENTRY)[:-HASH_SIZE] for name in ("prev", "input", "output"))
"""What comes before the value."""

_Form: TypeAlias = tuple[bytes, bytes, bytes, bytes, bool, bool, bool]
_details: dict[int, tuple[bytes, dict[str, Any]]] = {}
"""By its id, the encoding of a detail and the detail. One step after another brings the very same object."""


class Draft(Struct, gc=False):
    """The entries of one commit, before they are signed."""

    bodies: list[bytes] = []
    objects: dict[bytes, bytes] = {}
    """By hash, those that must be stored no later than the entries."""
    size: int = 0
    """Of its segment, but for the signature and for the differences of spilled objects."""
    spilled: int = 0
    """The bytes of its large objects."""

    def keep(self, address: bytes, data: bytes) -> None:
        self.objects[address] = data
        if len(data) <= SPILL_SIZE:
            self.size += _OBJECT_FRAME + len(data)
        else:
            self.size += _OBJECT_FRAME + SPILL_HEADER_SIZE
            self.spilled += len(data)


@lru_cache(1024, typed=True)
def _form(kind: Kind, cell: str | None, attempt: int, outcome: str | None) -> _Form:
    """What an entry shares with many others: these four fields, empty if absent, and the rules of its kind.

    A common kind has no private details, names no coordinator and is not the seal.
    """
    is_common = not (kind in private_details.FIELDS or kind in NAMES_COORDINATOR or kind is Kind.SEAL)
    return (
        b"" if cell is None else encode_field("cell", cell),
        encode_field("kind", kind.value),
        encode_field("attempt", attempt) if attempt else b"",
        b"" if outcome is None else encode_field("outcome", outcome),
        kind in TAKES_INPUT,
        kind in ENDS_ATTEMPT,
        is_common,
    )


@lru_cache(4096)
def _path(path: Path) -> bytes:
    return encode_field("path", path) if path else b""


@lru_cache(64)
def _signer(key: bytes, mesh: str) -> tuple[bytes, bytes, bytes]:
    return encode_field("v", VERSION), encode_field("key", key), encode_field("mesh", mesh)


def _detail(detail: dict[str, Any]) -> bytes:
    field = encode_field("detail", plain(detail))
    if len(field) <= KEPT_DETAIL_SIZE:
        if len(_details) >= KEPT_DETAILS:
            _details.clear()
        _details[id(detail)] = field, detail
    return field


class Chain:
    """One coordinator's part of a journal. Given a head, its first record must be a takeover.

    It links what it is given. Whether the entries are in a lawful order is for a reader to judge.
    """

    def __init__(self, identity: Identity, run: str, epoch: int, head: Head | None = None) -> None:
        head = head or Head()
        self._identity, self._epoch, self._began = identity, epoch, head
        self._fields = (
            *_signer(identity.id, identity.certificate.mesh),
            encode_field("run", run),
            encode_field("epoch", epoch),
        )
        self._valid_from, self._valid_until = (
            max(identity.certificate.not_before, 0),
            identity.certificate.not_after,
        )
        self.seq, self.hash = head.seq, head.hash
        """Of the last entry."""
        self.latest = 0
        """The latest time in this coordinator's entries."""
        self._intents = dict(head.intents)
        self._sealed_at: int | None = None
        self._stored: set[bytes] = set()
        self._salts = chain.from_iterable(map(_SALTS.unpack, map(os.urandom, repeat(_SALTS.size))))

    @property
    def head(self) -> Head:
        """It costs a copy of the open intents."""
        if self.seq == self._began.seq:
            return self._began
        return Head(self.seq, self.hash, self._epoch, self._sealed_at == self.seq, dict(self._intents))

    def repeat_objects(self) -> None:
        """Store certificates again with the next entries that name them, for a reader that begins here."""
        self._stored.clear()

    def intent(self, path: Path) -> bytes:
        """The hash of the path's latest intent entry. KeyError once that attempt has ended."""
        return self._intents[path].hash

    def link(self, record: Record, draft: Draft, after: bytes | None = None) -> None:  # noqa: C901
        """Raises `Malformed`, and changes nothing, for a record that cannot be a valid entry.

        Every step comes here three times, so what most entries need is done in line.
        """
        path, time, detail, seq = record.path, record.time, record.detail, self.seq + 1
        cell, kind, attempt, outcome, takes_input, ends_attempt, is_common = _form(
            record.kind, record.cell, record.attempt, record.outcome
        )
        if not self._valid_from <= time <= self._valid_until:
            self._check_time(time)
        given = output = b""
        if (intent := self._intents.get(path)) is not None:
            if takes_input or intent.attempt != record.attempt:
                intent = None
            elif intent.input_hash is not None:
                given = _INPUT + intent.input_hash
        address = None
        if (payload := record.payload) is not None:
            payload = (next(self._salts) if record.salt is None else _checked(record.salt)) + payload
            if not is_common and (private := private_details.suffix(record.kind, detail)):
                payload, detail = payload + private, private_details.public(record.kind, detail)
            address = sha256(payload).digest()
            if takes_input:
                given = _INPUT + address
            else:
                output = _OUTPUT + address
        if is_usual := is_common and self._stored and not (record.objects or record.proof or after):
            anchor, proof, pinned, coordinator = _ABSENT
        else:
            anchor, proof, pinned, coordinator = self._rare_fields(record, after)
        version, key, mesh, run, epoch = self._fields
        # Keys are in deterministic order: shorter first, then by bytes.
        fields = (
            version,
            key,
            run,
            _SEQ + dumps(seq),
            cell,
            kind,
            mesh,
            _path(path),
            _PREV + self.hash,
            _TIME + dumps(time),
            anchor,
            epoch,
            given,
            proof,
            b"" if detail is None else known[0] if (known := _details.get(id(detail))) else _detail(detail),
            output,
            attempt,
            pinned,
            outcome,
            coordinator,
        )
        body = _MAPS[fields.count(b"")] + b"".join(fields)
        if len(body) > MAX_BODY_SIZE:
            check_size(body, MAX_BODY_SIZE)

        self.seq, self.hash = seq, sha256(body).digest()
        if time > self.latest:
            self.latest = time
        if takes_input and is_common:
            self._intents[path] = Intent(self.hash, record.attempt, address)
        elif ends_attempt and intent is not None:
            del self._intents[path]
        draft.bodies.append(body)
        draft.size += LENGTH_SIZE + len(body)
        if address and payload:
            draft.keep(address, payload)
        if not is_usual:
            self._note_rare(record, draft)

    def _check_time(self, time: int) -> None:
        """The certificate must be valid at the latest time, once an entry has this one."""
        if time < 0:
            raise Malformed(f"the time {time} is before 1970: check the clock")
        if not self._identity.certificate.valid_at(latest := max(self.latest, time)):
            raise Malformed(
                f"the certificate of {self._identity.name!r} is not valid at time {latest}: "
                "check the clock, or enrol the cell again"
            )

    def _rare_fields(self, record: Record, after: bytes | None) -> tuple[bytes, bytes, bytes, bytes]:
        return (
            b"" if after is None else encode_field("after", after),
            b"" if record.proof is None else encode_field("proof", record.proof),
            encode_field("objects", list(map(digest, record.objects))) if record.objects else b"",
            encode_field("coordinator", self._identity.name) if record.kind in NAMES_COORDINATOR else b"",
        )

    def _note_rare(self, record: Record, draft: Draft) -> None:
        if record.kind is Kind.SEAL:
            self._sealed_at = self.seq
        own = self._identity.id, self._identity.certificate_bytes
        for address, data in (own, *zip(map(digest, record.objects), record.objects, strict=True)):
            if address not in self._stored:
                self._stored.add(address)
                draft.keep(address, data)


def _checked(salt: bytes) -> bytes:
    if len(salt) != SALT_SIZE:
        raise Malformed(f"a salt has {SALT_SIZE} bytes, not {len(salt)}")
    return salt
