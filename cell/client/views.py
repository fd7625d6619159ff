"""What the operations answer."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct

from cellmesh.cell.client.replies import Piece
from cellmesh.coordinator.core.origin import Status, Tolerated
from cellmesh.dsl.code import Code
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme
from cellmesh.executors.usage import ModelUsage
from cellmesh.journal.records import Kind, Path


class Scope(StrEnum):
    READ = "read"
    DRIVE = "drive"
    ADMIN = "admin"
    AUDIT = "audit"


class StepState(StrEnum):
    RUNNING = "running"
    QUEUED = "queued"
    """For a slot."""
    IN_LINE = "in_line"
    """The whole run waits for its turn, under a concurrency limit or behind its schedule's last run."""
    UNPLACED = "unplaced"
    """No live cell is eligible."""
    SLEEPING = "sleeping"
    APPROVAL = "approval"
    MESSAGE = "message"
    CHILD = "child"
    HELD = "held"
    PAUSED = "paused"


class Progress(Struct, frozen=True):
    """The latest heartbeat of a step, which may be that of an earlier attempt."""

    time: datetime
    attempt: int
    details: Json


class Step(Struct, frozen=True, kw_only=True):
    """A step that is under way."""

    node: str
    """Its path, as text."""
    path: Path
    attempt: int
    state: StepState
    why: str
    cell: str | None = None
    deadline: datetime | None = None
    agent: str | None = None
    """Whose inbox it waits on."""
    child: str | None = None
    remote: str | None = None
    remote_run: str | None = None
    """In place of `child`, for one on another mesh."""
    child_status: Status | None = None
    """Where the node says `child_status: show` or `pass`."""
    actions: tuple[str, ...] = ()
    """What an operator may do about an incident."""
    incident: int | None = None
    """Tells it from the run's other incidents. Attempts count from 1 again if a node around it is retried."""
    shown: Json = None
    """What a waiting step presents to whoever answers it."""
    handle: str | None = None
    """Of an approval or a link, for a client that may drive the run."""
    heartbeat: Progress | None = None


class Run(Struct, frozen=True, kw_only=True):
    """A run. If `withheld` is set, the cell that answered may not serve its output, error and steps."""

    id: str
    workflow: str
    status: Status
    ending: Status | None = None
    """The status that it will end with, while its steps stop and its compensations and `finally` run."""
    started: datetime
    ended: datetime | None = None
    output: Json = None
    error: str | None = None
    label: str | None = None
    correlation: str | None = None
    attributes: dict[str, str] = {}
    attribute_faults: dict[str, str] = {}
    """Why an attribute has no value, although the data that it reads is there."""
    caller: str | None = None
    initiator: str | None = None
    parent: str | None = None
    mock: bool = False
    """Mocks took the place of its effects."""
    rerun_of: str | None = None
    rerun_by: tuple[str, ...] = ()
    """The people who reran it, or a run that it is a rerun of. They count as initiators too."""
    reruns: tuple[str, ...] = ()
    """The ids of its reruns, oldest first. A list has them only with `errors`."""
    migrations: int = 0
    """How often it has moved to another document. `workflow` is the name of the last."""
    steps: tuple[Step, ...] = ()
    tolerated: tuple[Tolerated, ...] = ()
    """The first of the failures that a join absorbed or a node tolerated, with those of its children."""
    tolerated_count: int = 0
    usage: dict[str, ModelUsage] = {}
    """By model. That of a child counts once the child has ended."""
    withheld: str | None = None
    undelivered: str | None = None
    """Why a notice to its caller was given up."""


class Page(Struct, frozen=True):
    """Runs, newest first. Only a null `cursor` means that there are no more."""

    runs: list[Run]
    cursor: str | None


class Entry(Struct, frozen=True, kw_only=True):
    """An entry of a journal, without its payload."""

    seq: int
    kind: Kind
    time: datetime
    node: str | None
    path: Path
    attempt: int | None
    cell: str
    """Where the step ran; for every other entry, the coordinator."""
    epoch: int
    outcome: str | None
    input_hash: str | None
    output_hash: str | None
    detail: dict[str, Any] | None
    code: Code | None = None
    """On the entry that ends an attempt of a skill, the code that ran."""


class Event(Struct, frozen=True, omit_defaults=True):
    """A new `entry`, a `piece` of a reply or, last of all, the `run` as it ended."""

    entry: Entry | None = None
    run: Run | None = None
    piece: Piece | None = None


class Definition(Struct, frozen=True):
    """A published workflow."""

    name: str
    digest: str
    description: str
    inputs: Json
    published: Annotated[int, Meta(description="Milliseconds since 1970.")]
    version: int = 1
    """Goes up each time that another document is published under its name."""
    mcp: Annotated[bool, Meta(description="It is served as an MCP tool.")] = False


class Reply(StrEnum):
    """What a step says to the holder of its handle. Only `resumed` has changed anything."""

    OPEN = "open"
    RESUMED = "resumed"
    REFUSED = "refused"
    MOVED_ON = "moved_on"
    EXPIRED = "expired"


class Ballot(Struct, frozen=True):
    """What a signed vote binds itself to. The hashes are in hex."""

    run: str
    path: Path
    attempt: int
    intent: str
    shown: str


class Answer(Struct, frozen=True):
    """A step's reply, with its reasons."""

    reply: Reply
    messages: tuple[str, ...] = ()


class StepView(Answer, frozen=True, kw_only=True):
    """What to show to whoever answers a step. It is filled in only if the reply is `open`."""

    node: str | None = None
    title: Json = None
    description: Json = None
    show: Json = None
    form: Json = None
    outcomes: tuple[str, ...] = ()
    deadline: datetime | None = None
    ballot: Ballot | None = None


class Sent(Struct, frozen=True):
    """`fresh` is false if a message with this id was sent before."""

    fresh: bool


class Caller(Struct, frozen=True, kw_only=True):
    """A program that may call the mesh."""

    name: str
    tenant: str
    client_id: str
    scopes: tuple[Scope, ...]
    proofs: tuple[Scheme, ...]
    identity_scheme: str
    presence_return: str | None = None
    """The one address to which a person who has consented is sent back."""
    presence_seconds: int = 0
    """How long its unused presence keys last. With 0, as the cells' config says."""
    consent: bool = True
    """Whether a person is asked before it gets their presence."""
    clearance: str | None = None
    """The highest level that it reaches."""


class Credentials(Struct, frozen=True):
    """A caller with its secret, which is shown this once."""

    caller: Caller
    client_secret: str


class Person(Struct, frozen=True):
    """An account in a tenant's directory."""

    name: str
    roles: tuple[str, ...] = ()
    blocked: bool = False
    scopes: tuple[Scope, ...] = ()
    """What they may do with every run of the tenant, while signed in at the mesh itself."""
    clearance: str | None = None
    """The highest level that they reach."""


class Me(Struct, frozen=True, kw_only=True):
    """Who makes a call. A person who is signed in at the mesh itself needs no `caller`."""

    tenant: str
    caller: str | None
    scopes: tuple[Scope, ...]
    person: str | None
    roles: tuple[str, ...]
    proof: Scheme | None
    csrf: str | None
    """What a page must send in the header `Cellmesh-CSRF` with each call but a GET."""
    takes_names: bool | None = None
    """Whether the caller is granted the proof `asserted`, and has an identity scheme."""


class SignInLink(Struct, frozen=True):
    """A `path` on any cell, which signs a person in once."""

    path: str
    expires_in: int
    url: str | None = None
    """All of the link, if the live cells say where browsers reach them."""


class Presence(Struct, frozen=True):
    """Whom a presence key proves, and for how many more seconds if it is not used."""

    person: str
    expires_in: int


class PresenceKey(Presence, frozen=True):
    """A presence key, which is shown this once."""

    key: str


class ApprovalStatus(StrEnum):
    OPEN = "open"
    APPROVED = "approved"
    REJECTED = "rejected"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    WITHDRAWN = "withdrawn"
    """The run stopped asking for another reason."""


class CastVote(Struct, frozen=True):
    """A vote that has counted."""

    voter: str
    vote: str
    comment: str


class Approval(Struct, frozen=True, kw_only=True):
    """A step on which a person may vote. With `withheld`, this cell may not serve what it shows."""

    run: str
    workflow: str
    label: str | None
    initiator: str | None
    rerun_by: tuple[str, ...] = ()
    started: datetime
    node: str
    deadline: datetime | None
    withheld: str | None
    why: str | None = None
    title: Json = None
    description: Json = None
    show: Json = None
    form: Json = None
    shown: str | None = None
    """A vote that states this counts only for what is shown here."""
    attempt: int | None = None
    needed: int | None = None
    """Approvals in all, with those among `votes`."""
    proof: Scheme | None = None
    """The weakest that it accepts."""
    votes: tuple[CastVote, ...] = ()
    status: ApprovalStatus = ApprovalStatus.OPEN
    ended: datetime | None = None


class Approvals(Struct, frozen=True):
    """Approvals, those of the newest run first. Only a null `cursor` means that there are no more."""

    approvals: list[Approval]
    cursor: str | None
