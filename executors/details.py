"""The details of the entries that executors ask for or take: waits, votes and children."""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from cellmesh.executors.usage import Decimal


class Scheme(StrEnum):
    """How a voter was proven to be that person, weakest first."""

    ASSERTED = "asserted"
    PRESENCE = "presence"
    SIGNATURE = "signature"


class VoteDetail(Struct, frozen=True):
    voter: str
    scheme: Scheme
    shown: bytes
    roles: tuple[str, ...] = ()


class ApprovalWait(Struct, frozen=True, tag="vote", tag_field="for"):
    quorum: int
    proof: Scheme
    shown: bytes
    """A keyed hash of what the approval shows, which each vote repeats."""
    approvers: list[str] = []
    """Empty once it is redacted, as an inbox's agent is."""


class InboxWait(Struct, frozen=True, tag="message", tag_field="for"):
    agent: str = ""


class LinkWait(Struct, frozen=True, tag="link", tag_field="for"):
    """For a message that is sent to the step's handle."""


WaitDetail: TypeAlias = ApprovalWait | InboxWait | LinkWait


class ChildStatus(StrEnum):
    IGNORE = "ignore"
    SHOW = "show"
    PASS = "pass"


class Allowance(Struct, frozen=True, omit_defaults=True):
    """What the budgets around a child run leave to it."""

    tokens: int | None = None
    cost: Decimal | None = None


class ChildDetail(Struct, frozen=True, omit_defaults=True):
    """An executor gives its settings, and the core adds `run`, and `digest` or `key`."""

    child_status: ChildStatus
    run: str = ""
    digest: bytes | None = None
    """Of a local child's document."""
    remote: str | None = None
    workflow: str | None = None
    key: str | None = None
    """These three are a remote child's. The key makes its start safe to repeat."""
    label: str | None = None
    correlation: str | None = None
    initiator: str | None = None
    rerun_by: list[str] = []
    live_variables: list[str] = []
    budget: Allowance | None = None
