"""Receipts and votes: what another cell or a person signs, and the coordinator only embeds."""

import os
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from cellmesh.journal.certificates import Certificate, Identity, Purpose, Trust
from cellmesh.journal.encoding import (
    SALT_SIZE,
    Count,
    Hash,
    Malformed,
    Signature,
    decode,
    digest,
    encode,
)
from cellmesh.journal.entries import ENDS_ATTEMPT
from cellmesh.journal.format1 import renamed_kind
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.records import Kind, Path, Record

VERSION = 1
RECORD_MAGIC = b"cellmesh record 1\n"
MAX_RECORD_OBJECTS = 4096


class BadProof(Exception):
    """A receipt or vote that does not show what its record claims."""


class _Statement(Struct, forbid_unknown_fields=True):
    v: int
    mesh: str
    run: str
    key: Hash
    intent: Hash
    kind: Kind
    outcome: str | None = None
    detail: dict[str, Any] | None = None
    cell: str | None = None
    output: Hash | None = None


def _statement(
    mesh: str, run: str, key: bytes, intent_hash: bytes, record: Record, output_hash: bytes | None
) -> bytes:
    return encode(
        {
            "v": VERSION,
            "mesh": mesh,
            "run": run,
            "key": key,
            "intent": intent_hash,
            "kind": str(record.kind),
            "outcome": record.outcome,
            "detail": record.detail,
            "cell": record.cell,
            "output": output_hash,
        }
    )


def _output_hash(record: Record) -> bytes | None:
    if record.payload is None:
        return None
    # With a salt of another length, the same hash would stand for another payload.
    if record.salt is None or len(record.salt) != SALT_SIZE:
        raise BadProof(f"its payload lacks a salt of {SALT_SIZE} bytes")
    return digest(record.salt + record.payload)


def _sign(identity: Identity, label: Label, run: str, intent_hash: bytes, record: Record) -> Record:
    record = structs.replace(record, salt=None if record.payload is None else os.urandom(SALT_SIZE))
    body = _statement(identity.mesh, run, identity.id, intent_hash, record, _output_hash(record))
    return structs.replace(
        record,
        proof=(body, identity.key.sign(label, body)),
        objects=tuple(dict.fromkeys((*record.objects, identity.certificate_bytes))),
    )


def sign_receipt(identity: Identity, run: str, intent_hash: bytes, record: Record) -> Record:
    """The end of an attempt, as the word of the cell that ran it. `cell` becomes that cell's name."""
    return _sign(identity, Label.RECEIPT, run, intent_hash, structs.replace(record, cell=identity.name))


def sign_vote(identity: Identity, run: str, intent_hash: bytes, record: Record) -> Record:
    """A vote, as the word of the person who cast it. Raises `BadProof` if the person may not say it."""
    _check_voter(identity.certificate, record)
    return _sign(identity, Label.VOTE, run, intent_hash, record)


def needs_proof(record: Record, coordinator: str) -> bool:
    detail = record.detail or {}
    if record.kind is Kind.VOTE:
        return detail.get("scheme") == "signature"
    if record.kind is Kind.FAILED and detail.get("unreported") is True:
        return False
    return record.kind in ENDS_ATTEMPT and record.cell is not None and record.cell != coordinator


def check_proof(trust: Trust, run: str, intent_hash: bytes, record: Record) -> Certificate:
    """The certificate of whoever signed the record. Raises `BadProof` or `Untrusted`.

    The certificate has to be valid at `record.time`, so check a record with the time it is journalled at.
    """
    return check_hashed_proof(trust, run, intent_hash, record, _output_hash(record))


def check_hashed_proof(
    trust: Trust, run: str, intent_hash: bytes, record: Record, output_hash: bytes | None
) -> Certificate:
    """`check_proof` for a record whose payload may have been redacted."""
    if record.proof is None:
        raise BadProof("it carries no receipt or signed vote")
    body, signature = record.proof
    try:
        key = decode(body, _Statement, version=VERSION).key
    except Malformed as error:
        raise BadProof(f"its proof cannot be read: {error}") from None
    certificate_bytes = next((data for data in record.objects if digest(data) == key), None)
    if certificate_bytes is None:
        raise BadProof("the certificate of its proof is not among its objects")
    certificate = trust.check(certificate_bytes)

    if record.kind is Kind.VOTE:
        label = Label.VOTE
        _check_voter(certificate, record)
    elif record.kind in ENDS_ATTEMPT:
        label = Label.RECEIPT
        if objection := certificate.objection(Purpose.CELL, record.cell or "", record.time):
            raise BadProof(objection)
    else:
        raise BadProof(f"a {record.kind} entry takes no proof")
    if not signed_by(certificate.public, label, body, signature):
        raise BadProof(f"its proof was not signed by {certificate.name!r}")
    try:
        expected = _statement(trust.mesh, run, key, intent_hash, record, output_hash)
    except Malformed as error:
        raise BadProof(f"nobody can have signed it: {error}") from None
    if body != expected:
        raise BadProof(f"{certificate.name!r} signed for another run, attempt or result")
    return certificate


def _check_voter(certificate: Certificate, record: Record) -> None:
    detail = record.detail or {}
    voter, roles = detail.get("voter"), detail.get("roles")
    if not (
        isinstance(voter, str)
        and isinstance(roles, (list, tuple))
        and isinstance(detail.get("shown"), (bytes, str))
        and isinstance(detail.get("scheme"), str)
    ):
        raise BadProof("a signed vote's detail needs `voter`, `roles`, `shown` and `scheme`")
    if objection := certificate.objection(Purpose.PERSON, voter, record.time):
        raise BadProof(objection)
    if any(role not in certificate.roles for role in roles):
        raise BadProof(f"{voter!r} claims a role beyond those certified: {list(certificate.roles)}")


class _Fields(Struct, forbid_unknown_fields=True):
    v: int
    kind: Kind
    time: Count
    path: Path = ()
    attempt: Count = 0
    outcome: str | None = None
    cell: str | None = None
    detail: dict[str, Any] | None = None
    salt: Annotated[bytes, Meta(min_length=SALT_SIZE, max_length=SALT_SIZE)] | None = None
    proof: tuple[bytes, Signature] | None = None
    payload: bool = False
    objects: Annotated[int, Meta(ge=0, le=MAX_RECORD_OBJECTS)] = 0


def encode_record(record: Record) -> bytes:
    """A record on its way to a coordinator, in a mailbox or in a cell's reply."""
    fields = {
        "v": VERSION,
        "kind": str(record.kind),
        "time": record.time,
        "path": record.path or None,
        "attempt": record.attempt or None,
        "outcome": record.outcome,
        "cell": record.cell,
        "detail": record.detail,
        "salt": record.salt,
        "proof": record.proof,
        "payload": record.payload is not None or None,
        "objects": len(record.objects) or None,
    }
    frames = FrameWriter(RECORD_MAGIC)
    frames.sized(encode(fields))
    if record.payload is not None:
        frames.sized(record.payload)
    for data in record.objects:
        frames.sized(data)
    return frames.finish()


def decode_record(data: bytes) -> Record:
    """Raises `Malformed`. Whether to believe the record is `check_proof`'s question."""
    frames = FrameReader(data, RECORD_MAGIC)
    fields = decode(frames.sized(), _Fields, version=VERSION)
    renamed = renamed_kind(fields.kind, fields.path, fields.outcome)
    record = Record(
        kind=renamed or fields.kind,
        time=fields.time,
        path=fields.path,
        attempt=fields.attempt,
        outcome=None if renamed else fields.outcome,
        cell=fields.cell,
        detail=fields.detail,
        payload=frames.sized() if fields.payload else None,
        salt=fields.salt,
        proof=fields.proof,
        objects=tuple(frames.sized() for _ in range(fields.objects)),
    )
    frames.finish()
    return record
