"""What a rule can read. Rules are checked against these types when their file is loaded."""

from typing import Any, Literal, NewType, TypedDict

from cellmesh.dsl.expr import Timestamp
from cellmesh.dsl.model import FINALLY
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.admin import Act

NodeId = NewType("NodeId", str)
EffectName = NewType("EffectName", str)
"""An effect's kind and name, such as `skill:pay`."""
OutcomeName = NewType("OutcomeName", str)
RoleName = NewType("RoleName", str)
StepType = NewType("StepType", str)
DESCRIBE = "describe"
"""The type of a step in which an agent asks a cell for the description of a skill or tool."""
STEP_TYPES = (*NODE_TYPES.types, FINALLY, EffectKind.MODEL.value, DESCRIBE)

Status = Literal["completed", "failed", "refused", "cancelled", "live"]
ActionName = Literal[
    "retry", "supply", "skip", "cancel_branch", "fail",
    "pause", "resume", "cancel", "set_variables", "migrate", "rerun",
]  # fmt: skip


class Run(TypedDict):
    id: str
    workflow: str
    tenant: str
    caller: str | None
    label: Json
    correlation: Json
    parent: str | None
    rerun_of: str | None
    rerun_by: list[str]
    test: bool
    started: Timestamp
    ended: Timestamp | None
    ended_after: Timestamp | None
    ended_before: Timestamp | None


class Document(TypedDict):
    run: str
    workflow: str
    digest: str
    published: bool
    time: Timestamp


class Vote(TypedDict):
    run: str
    node: NodeId
    path: str
    attempt: int
    voter: str
    vote: Literal["approved", "rejected"]
    proof: Scheme
    roles: list[RoleName]
    time: Timestamp
    comment: Json
    answers: Json


class Code(TypedDict):
    digest: str
    version: str | None
    release: str | None


class Step(TypedDict):
    """One attempt."""

    run: str
    node: NodeId
    path: str
    attempt: int
    type: StepType
    effect: EffectName | None
    outcome: OutcomeName | None
    cell: str | None
    topology: Json
    clearance: str | None
    source: Literal["receipt", "coordinator", "lost", "mock", "reused"] | None
    code: Code | None
    started: Timestamp
    ended: Timestamp | None
    input: Json
    output: Json


class Action(TypedDict):
    run: str
    action: ActionName
    node: NodeId | None
    path: str | None
    by: str | None
    caller: str | None
    user: str | None
    time: Timestamp
    value: Json


DETAIL_KEYS = (
    "name", "tenant", "client_id", "scopes", "proofs", "identity_scheme", "presence_return",
    "presence_seconds", "consent", "clearance", "roles", "blocked", "seconds", "digest", "version",
    "workflow", "cron", "timezone", "overlap", "catch_up", "input_changed", "due",
    "url", "secret", "timeout", "default", "disabled", "topology", "notices", "notice_rate", "presence_url",
    "form_url", "partner", "oldest_wire", "wire", "mesh",
    "runs", "messages", "copies", "payloads", "held", "recovered", "accept_loss",
    "start_key_days", "message_id_days", "finished_run_days", "since", "until",
    "purpose", "pool", "not_after", "key", "keys", "place", "from", "kind",
)  # fmt: skip
"""Every key that an admin record's `detail` can have."""
Detail = NewType("Detail", dict[str, Json])


class Admin(TypedDict):
    act: Act
    subject: str
    tenant: str | None
    by: str | None
    proof: Scheme | None
    caller: str | None
    user: str | None
    signer: str
    time: Timestamp
    detail: Detail


class Names(TypedDict):
    run: Run
    status: Status
    initiator: str | None
    input: Json
    output: Json
    documents: list[Document]
    votes: list[Vote]
    steps: list[Step]
    actions: list[Action]
    admin: list[Admin]


Fields = dict[str, Any]
"""One of the types above while it is gathered, when any value may be `Unknown`."""

_LAST_TIME = 253_402_300_799_999


def timestamp(milliseconds: int) -> Timestamp:
    """A signer may claim any time, and an expression's timestamps end with the year 9999."""
    return Timestamp(min(milliseconds, _LAST_TIME) * 1_000_000)
