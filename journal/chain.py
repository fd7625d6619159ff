"""Writing a run's journal: each record becomes an entry that names the one before."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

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
    encode_ordered,
    plain,
)
from cellmesh.journal.entries import (
    ENDS_ATTEMPT,
    NAMES_COORDINATOR,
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


class Link(Struct, frozen=True, gc=False):
    seq: int
    hash: bytes
    signed: Signed
    """With an empty signature until its commit is signed."""
    objects: dict[bytes, bytes]
    """By hash, the objects that must be stored no later than the entry."""

    @property
    def size(self) -> int:
        """What it adds to a segment from which large objects are spilled, but for their differences."""
        size = LENGTH_SIZE + len(self.signed[0]) + SIGNATURE_SIZE
        for data in self.objects.values():
            size += HASH_SIZE + LENGTH_SIZE + (len(data) if len(data) <= SPILL_SIZE else SPILL_HEADER_SIZE)
        return size


def _salts() -> Iterator[bytes]:
    while True:
        drawn = os.urandom(SALT_SIZE * _SALTS_PER_DRAW)
        for start in range(0, len(drawn), SALT_SIZE):
            yield drawn[start : start + SALT_SIZE]


class Chain:
    """One coordinator's part of a journal. Given a head, its first record must be a takeover.

    It signs what it is given. Whether the entries are in a lawful order is for a reader to judge.
    """

    def __init__(self, identity: Identity, run: str, epoch: int, head: Head | None = None) -> None:
        head = head or Head()
        self._identity = identity
        self._run = run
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
        identity, kind = self._identity, record.kind
        if record.time < 0:
            raise Malformed(f"the time {record.time} is before 1970: check the clock")
        latest = max(self._latest, record.time)
        if not identity.certificate.valid_at(latest):
            raise Malformed(
                f"the certificate of {identity.name!r} is not valid at time {latest}: "
                "check the clock, or enrol the cell again"
            )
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
        return Link(self._seq, self._hash, (body, b""), objects)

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
        # Keys are in deterministic order (shorter first, then by bytes), which spares the encoder a sort.
        identity = self._identity
        fields: dict[str, Any] = {"v": VERSION, "key": identity.id, "run": self._run, "seq": self._seq + 1}
        if record.cell is not None:
            fields["cell"] = record.cell
        fields["kind"] = str(record.kind)
        fields["mesh"] = identity.certificate.mesh
        if record.path:
            fields["path"] = record.path
        fields["prev"] = self._hash
        fields["time"] = record.time
        if after is not None:
            fields["after"] = after
        fields["epoch"] = self._epoch
        if input_hash is not None:
            fields["input"] = input_hash
        if record.proof is not None:
            fields["proof"] = record.proof
        if record.detail is not None:
            fields["detail"] = plain(record.detail)
        if output_hash is not None:
            fields["output"] = output_hash
        if record.attempt:
            fields["attempt"] = record.attempt
        if pinned:
            fields["objects"] = pinned
        if record.outcome is not None:
            fields["outcome"] = record.outcome
        if record.kind in NAMES_COORDINATOR:
            fields["coordinator"] = identity.name
        return encode_ordered(fields)
