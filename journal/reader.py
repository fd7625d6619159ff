"""Reading a run's journal, one checked entry after another."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct

from cellmesh.journal import private_details, signatures
from cellmesh.journal.certificates import Certificate, Purpose, Trust, Untrusted
from cellmesh.journal.encoding import SALT_SIZE, Malformed, digest
from cellmesh.journal.entries import (
    ENDS_ATTEMPT,
    NAMES_COORDINATOR,
    NO_ENTRY,
    TAKES_INPUT,
    Body,
    Head,
    Intent,
    decode,
)
from cellmesh.journal.proofs import BadProof, check_hashed_proof, needs_proof
from cellmesh.journal.records import Kind, Path, Record, Signed

__all__ = ["Entry", "Invalid", "Reader", "Rule", "decode"]


class Rule(StrEnum):
    ENCODING = "encoding"
    MESH = "mesh"
    RUN = "run"
    SEQUENCE = "sequence"
    PREVIOUS = "previous"
    CERTIFICATE = "certificate"
    SIGNATURE = "signature"
    START = "start"
    SEAL = "seal"
    TAKEOVER = "takeover"
    OBJECT = "object"
    INPUT = "input"
    PROOF = "proof"
    BUNDLE = "bundle"


class Invalid(Exception):
    """The entry at `seq` breaks a rule: a `Rule`, or one of replay's own."""

    def __init__(self, seq: int, rule: str, message: str) -> None:
        super().__init__(seq, rule, message)
        self.seq = seq
        self.rule = rule
        self.message = message

    def __str__(self) -> str:
        return f"entry {self.seq} is invalid ({self.rule}): {self.message}"


class Entry(Struct, frozen=True, gc=False):
    seq: int
    hash: bytes
    epoch: int
    time: int
    kind: Kind
    path: Path
    attempt: int
    cell: str | None
    outcome: str | None
    detail: dict[str, Any] | None
    input_hash: bytes | None
    output_hash: bytes | None
    signer: Certificate
    coordinator: str
    """The name of the cell that signed."""
    prover: Certificate | None
    """Of the cell or person whose receipt or vote the entry embeds."""
    record: Record
    redacted: bool
    """The entry has a payload, but it is absent: `record.payload` is None."""


class Reader:
    """`objects` may grow between reads. An entry that is refused leaves the head where it was."""

    def __init__(
        self, trust: Trust, run: str, objects: Mapping[bytes, bytes], *, allow_redacted: bool = False
    ) -> None:
        self._trust = trust
        self._run = run
        self._objects = objects
        self._allow_redacted = allow_redacted
        self._seq = 0
        self._hash = NO_ENTRY
        self._epoch = 0
        self._latest = 0
        self._key = b""
        self._coordinator = ""
        self._sealed = False
        self._intents: dict[Path, Intent] = {}
        self._pinned: dict[bytes, bytes] = {}

    @property
    def head(self) -> Head:
        return Head(self._seq - 1, self._hash, self._epoch, self._sealed, dict(self._intents))

    @property
    def pinned(self) -> Mapping[bytes, bytes]:
        """By hash, the certificates and other objects, but for payloads, that entries have named."""
        return self._pinned

    @property
    def coordinator(self) -> str:
        """The cell that signed the last entry."""
        return self._coordinator

    def skip_to(self, head: Head, key: bytes, coordinator: str, latest: int) -> None:
        """Go on after an entry that is vouched for, given its signer and the latest time of their entries."""
        self._seq, self._hash, self._epoch, self._intents = (
            head.seq + 1,
            head.hash,
            head.epoch,
            dict(head.intents),
        )
        self._key, self._coordinator, self._latest = key, coordinator, latest

    def entries(self, signed: Iterable[Signed]) -> Iterator[Entry]:
        """Check the next entries, which must end with a whole commit. Raises `Invalid` or `Untrusted`.

        The entries of a commit share the signature of its last one, which covers the others through their
        hashes. None of them is given before that has been checked.
        """
        for signature, group in groupby(signed, itemgetter(1)):
            commit = self._chained([data for data, _ in group])
            # 3. The root certified its key.
            signer = self._trust.check(self._pin(commit[0][0].key))
            # 4. That key signed the stored bytes.
            if not signatures.covers(signer.public, commit[-1][1], signature):
                raise Invalid(commit[-1][0].seq, Rule.SIGNATURE, f"it is not what {signer.name!r} signed")
            for body, _, entry_hash in commit:
                yield self._read(body, entry_hash, signer)

    def read(self, signed: Signed) -> Entry:
        """For an entry that is a commit by itself."""
        return next(self.entries([signed]))

    def _chained(self, bodies: list[bytes]) -> list[tuple[Body, bytes, bytes]]:
        """Each body as it is read, as it is stored, and its hash."""
        commit: list[tuple[Body, bytes, bytes]] = []
        previous = self._hash
        for seq, data in enumerate(bodies, self._seq):
            # 1. The body is strict CBOR of a known version, with known fields of the right types.
            try:
                body = decode(data)
            except Malformed as error:
                raise Invalid(seq, Rule.ENCODING, str(error)) from None
            # 2. It belongs here: mesh, run, sequence number and previous hash.
            self._check_place(body, seq, previous)
            if commit and body.key != commit[0][0].key:
                raise Invalid(seq, Rule.SIGNATURE, "it shares its signature with an entry of another key")
            commit.append((body, data, previous := digest(data)))
        return commit

    def _read(self, body: Body, entry_hash: bytes, signer: Certificate) -> Entry:
        coordinator = self._coordinator if body.coordinator is None else body.coordinator
        # 5. The start is first and only, nothing follows the seal, and only a takeover changes the writer.
        self._check_order(body)
        # 6. The certificate is for a cell of the coordinator's name, at the latest time of its epoch so
        #    far: mail, and what a crash cut short, keep a time from before the takeover.
        latest = body.time if body.kind in NAMES_COORDINATOR else max(self._latest, body.time)
        if objection := signer.objection(Purpose.CELL, coordinator, latest):
            raise self._invalid(Rule.CERTIFICATE, objection)
        # 7. Its objects are present and match their hashes.
        record = self._restore(body)
        # 8. It repeats the input hash of its attempt's intent.
        intent = self._check_input(body)
        # 9. Another cell's result and a signed vote carry a proof made for that very intent.
        prover = None
        if record.proof is not None or needs_proof(record, coordinator):
            prover = self._check_proof(body, record, intent)

        self._latest = latest
        self._advance(body, entry_hash, coordinator, intent)
        return Entry(
            body.seq,
            self._hash,
            body.epoch,
            body.time,
            body.kind,
            body.path,
            body.attempt,
            body.cell,
            body.outcome,
            record.detail,
            body.input_hash,
            body.output_hash,
            signer,
            coordinator,
            prover,
            record,
            record.payload is None and body.payload_hash is not None,
        )

    def _invalid(self, rule: Rule, message: str) -> Invalid:
        return Invalid(self._seq, rule, message)

    def _check_place(self, body: Body, seq: int, previous: bytes) -> None:
        if body.mesh != self._trust.mesh:
            if seq == 0:
                raise Untrusted(
                    f"the run is of mesh {body.mesh[:64]!r}, but the root is of mesh {self._trust.mesh!r}"
                )
            raise Invalid(seq, Rule.MESH, "it is of another mesh")
        if body.run != self._run:
            raise Invalid(seq, Rule.RUN, f"it is of another run, {body.run[:200]!r}")
        if body.seq != seq:
            raise Invalid(seq, Rule.SEQUENCE, f"entry {body.seq} stands in its place")
        if body.prev != previous:
            raise Invalid(seq, Rule.PREVIOUS, "it does not follow from the entry before it")

    def _check_order(self, body: Body) -> None:
        if (body.kind is Kind.START) != (self._seq == 0):
            raise self._invalid(Rule.START, "the first entry, and no other, must be the start")
        if self._sealed:
            raise self._invalid(Rule.SEAL, "it follows the seal")
        if (body.kind in NAMES_COORDINATOR) != (body.coordinator is not None):
            raise self._invalid(
                Rule.TAKEOVER, "a start or takeover, and no other entry, names the coordinator"
            )
        if body.kind is Kind.TAKEOVER:
            if body.epoch <= self._epoch:
                raise self._invalid(Rule.TAKEOVER, f"its epoch {body.epoch} is not above {self._epoch}")
        elif self._seq and (body.epoch != self._epoch or body.key != self._key):
            raise self._invalid(Rule.TAKEOVER, "the signer or the epoch changed without a takeover")

    def _object(self, address: bytes) -> bytes:
        data = self._objects.get(address)
        if data is None:
            raise self._invalid(Rule.OBJECT, f"object {address.hex()} is missing")
        if digest(data) != address:
            raise self._invalid(Rule.OBJECT, f"object {address.hex()} does not match its hash")
        return data

    def _pin(self, address: bytes) -> bytes:
        # Hashed once, however many entries name it.
        if address not in self._pinned:
            self._pinned[address] = self._object(address)
        return self._pinned[address]

    def _restore(self, body: Body) -> Record:
        payload = salt = None
        address, detail = body.payload_hash, body.detail
        if address is not None and (not self._allow_redacted or address in self._objects):
            salted = self._object(address)
            if len(salted) < SALT_SIZE:
                raise self._invalid(Rule.OBJECT, "its payload has no salt")
            try:
                salt, (detail, payload) = salted[:SALT_SIZE], private_details.split(body.kind, detail, salted)
            except Malformed as error:
                raise self._invalid(Rule.OBJECT, str(error)) from None
        return Record(
            body.kind,
            body.time,
            body.path,
            body.attempt,
            body.outcome,
            body.cell,
            detail,
            payload,
            salt,
            body.proof,
            tuple(map(self._pin, body.objects)),
        )

    def _check_input(self, body: Body) -> Intent | None:
        """The intent of the open attempt that the entry belongs to, if there is one."""
        if body.kind in TAKES_INPUT:
            if body.output_hash is not None:
                raise self._invalid(Rule.INPUT, f"a {body.kind} entry has no output")
            return None
        intent = self._intents.get(body.path)
        if intent is not None and intent.attempt != body.attempt:
            intent = None
        if body.input_hash != (None if intent is None else intent.input_hash):
            raise self._invalid(Rule.INPUT, "its input is not that of its attempt's intent")
        return intent

    def _check_proof(self, body: Body, record: Record, intent: Intent | None) -> Certificate:
        if intent is None:
            raise self._invalid(Rule.PROOF, "it reports on an attempt that is not open")
        try:
            return check_hashed_proof(self._trust, self._run, intent.hash, record, body.output_hash)
        except BadProof as error:
            raise self._invalid(Rule.PROOF, str(error)) from None

    def _advance(self, body: Body, entry_hash: bytes, coordinator: str, intent: Intent | None) -> None:
        self._seq += 1
        self._hash = entry_hash
        self._epoch = body.epoch
        self._key = body.key
        self._coordinator = coordinator
        self._sealed = body.kind is Kind.SEAL
        if body.kind is Kind.INTENT:
            self._intents[body.path] = Intent(entry_hash, body.attempt, body.input_hash)
        elif intent is not None and body.kind in ENDS_ATTEMPT:
            del self._intents[body.path]
