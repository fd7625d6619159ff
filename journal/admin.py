"""Admin records: signed statements of who changed what in a mesh, and when."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.journal import signers
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import MAX_BODY_SIZE, SIGNATURE_SIZE, Count, Hash, Malformed, digest
from cellmesh.journal.keys import Label
from cellmesh.journal.signers import Signer, Statement

MAX_RECORD_SIZE = MAX_BODY_SIZE + SIGNATURE_SIZE
ROOT = "root"


class Act(StrEnum):
    ADD_CALLER = "add_caller"
    CHANGE_CALLER = "change_caller"
    ROTATE_SECRET = "rotate_secret"
    REMOVE_CALLER = "remove_caller"
    ADD_PERSON = "add_person"
    CHANGE_PERSON = "change_person"
    REMOVE_PERSON = "remove_person"
    SIGN_IN_LINK = "sign_in_link"
    PUBLISH = "publish"
    PUBLISH_CONTRACT = "publish_contract"
    SAVE_SCHEDULE = "save_schedule"
    PAUSE_SCHEDULE = "pause_schedule"
    RESUME_SCHEDULE = "resume_schedule"
    TRIGGER_SCHEDULE = "trigger_schedule"
    BACKFILL_SCHEDULE = "backfill_schedule"
    REMOVE_SCHEDULE = "remove_schedule"
    SAVE_REMOTE = "save_remote"
    HANDSHAKE = "handshake"
    MARK_REMOTE = "mark_remote"
    REMOVE_REMOTE = "remove_remote"
    ERASE = "erase"
    REDACT = "redact"
    RECOVER = "recover"
    RELEASE_RUN = "release_run"
    MOVE_BLOBS = "move_blobs"
    MOVE_STORE = "move_store"
    SET_RETENTION = "set_retention"
    PLACE_HOLD = "place_hold"
    LIFT_HOLD = "lift_hold"
    ENROLL = "enroll"
    WITHDRAW_ROLES = "withdraw_roles"
    ROTATE_KEY = "rotate_key"
    DESTROY_KEYS = "destroy_keys"
    REVOKE = "revoke"
    UPGRADE = "upgrade"
    ADOPT = "adopt"

    @property
    def needs_root(self) -> bool:
        return self in _ROOT_ACTS


_ROOT_ACTS = frozenset(
    {Act.SET_RETENTION, Act.PLACE_HOLD, Act.LIFT_HOLD, Act.UPGRADE, Act.ADOPT}
    | {Act.ENROLL, Act.WITHDRAW_ROLES, Act.ROTATE_KEY, Act.DESTROY_KEYS, Act.REVOKE}
)


class Actor(Struct, frozen=True, kw_only=True):
    """Who acted, on the word of whoever signed."""

    by: str | None = None
    """A person."""
    proof: str | None = None
    """How that person was proven."""
    caller: str | None = None
    user: str | None = None
    """The login name of a process that held the store itself."""


class Change(Struct, frozen=True):
    """What an act did to one item of the store."""

    key: str
    serial: Count
    """Above that of the item's earlier changes."""
    content: Hash | None = None
    """Of what it left there. None if it removed the item."""


class AdminRecord(Actor, frozen=True, kw_only=True):
    id: str
    time: int
    act: Act
    tenant: str | None
    """None for an act on the whole mesh."""
    subject: str
    """The name of what was acted on."""
    detail: dict[str, Any]
    signer: str
    """`root`, or `cell:NAME`."""
    clearance: str
    change: Change | None = None
    leaf: int | None = None
    """Its place in the ledger, where that is known."""

    @property
    def order(self) -> int:
        """About its time. But the changes of one item keep their order, whatever the signers' clocks said."""
        return self.time if self.change is None else self.change.serial

    @property
    def who(self) -> str:
        named = {"person": self.by, "caller": self.caller, "user": self.user}
        return ", ".join(f"{kind} {name}" for kind, name in named.items() if name) or self.signer


class _Body(Statement, frozen=True, kw_only=True):
    id: str
    act: Act
    tenant: str | None = None
    subject: str
    detail: str
    """A JSON object."""
    by: str | None = None
    proof: str | None = None
    caller: str | None = None
    user: str | None = None
    key: str | None = None
    serial: Count = 0
    content: Hash | None = None


def sign(
    signer: Signer,
    id: str,
    time: int,
    act: Act,
    tenant: str | None,
    subject: str,
    detail: object,
    actor: Actor,
    change: Change | None = None,
) -> bytes:
    """A record's body, then its signature."""
    return signer.sign(
        Label.ADMIN,
        time,
        id=id,
        act=act.value,
        tenant=tenant,
        subject=subject,
        detail=msgspec.json.encode(detail or {}).decode(),
        **(msgspec.structs.asdict(change) if change else {}),
        **msgspec.structs.asdict(actor),
    )


def hash_of(signed: bytes) -> bytes:
    """What its leaf names."""
    return digest(signed[:-SIGNATURE_SIZE])


def parse(signed: bytes) -> AdminRecord:
    """Read a record without asking who signed it. Raises `Malformed`."""
    return _record(signers.parse(signed, _Body))


def checked(trust: Trust, signed: bytes) -> AdminRecord:
    """Raises `Malformed` or `Untrusted`."""
    return _record(_checked(trust, signed)[0])


def signer_of(trust: Trust, signed: bytes) -> tuple[Statement, bytes]:
    """What a record says of its signer, and that one's public key. Raises `Malformed` or `Untrusted`."""
    return _checked(trust, signed)


def _checked(trust: Trust, signed: bytes) -> tuple[_Body, bytes]:
    body = signers.parse(signed, _Body)
    public = signers.check(trust, Label.ADMIN, signed, body)
    if body.act.needs_root and body.cell is not None:
        raise Untrusted(f"only the root may sign `{body.act}`, and the cell {body.cell!r} did")
    return body, public


def _record(body: _Body) -> AdminRecord:
    try:
        detail = msgspec.json.decode(body.detail, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise Malformed("its detail is not a JSON object") from None
    return AdminRecord(
        id=body.id,
        time=body.time,
        act=body.act,
        tenant=body.tenant,
        subject=body.subject,
        detail=detail,
        by=body.by,
        proof=body.proof,
        caller=body.caller,
        user=body.user,
        signer=ROOT if body.cell is None else f"cell:{body.cell}",
        clearance=body.clearance,
        change=None if body.key is None else Change(body.key, body.serial, body.content),
    )
