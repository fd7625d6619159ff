"""What the operations take. A request's docstring is also that of its method and of its OpenAPI operation."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cellmesh.cell.client import views
from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.operations import MAX_TAG as MAX_TAG
from cellmesh.cell.client.operations import A, Many, Media, OrText, Request, Stream, operation
from cellmesh.cell.client.views import Run, Scope
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl.load import MAX_DOCUMENTS
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme

MAX_KEY = 128
MAX_NAMES = 100
MAX_PAGE = 1000
MAX_COMMENT = 10_000
MAX_PATH_TEXT = 4096
MAX_SIGNED_VOTE = 1024 * 1024
MAX_MOCK = 1024 * 1024
MAX_WAIT_SECONDS = 60
MAX_RERUN_BY = 20
LINK_SECONDS = 900
MAX_LINK_SECONDS = 7 * 86_400
ACCOUNT = "account"

Tag = Annotated[str, Meta(min_length=1, max_length=MAX_TAG)]
Tags = Annotated[Many[Tag], Meta(max_length=MAX_NAMES)]
NodeName = Annotated[
    str, Meta(min_length=1, max_length=MAX_PATH_TEXT, description="A node's id, or its path.")
]
Moment = Annotated[datetime, Meta(tz=True)]
RunId = Annotated[str, Meta(pattern=f"^{RUN_ID.pattern}$")]
Cursor = Annotated[RunId, Meta(description="From the page before.")]
Limit = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
Comment = Annotated[str, Meta(max_length=MAX_COMMENT)]
Sources = Annotated[
    tuple[str, ...],
    Meta(min_length=1, max_length=MAX_DOCUMENTS, description="A pinned workflow, then all that it includes."),
]
SignedVote = Annotated[bytes, Meta(max_length=MAX_SIGNED_VOTE, description="Signed by the person's own key.")]
TRACEPARENT = re.compile(r"^00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}$")
Traceparent = Annotated[str, Meta(pattern=TRACEPARENT.pattern, description="W3C. The header is read too.")]
Anonymous = Annotated[
    bool, Meta(description="No person is behind it. A `two_person` approval needs a person or this.")
]
CallerName = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Scopes = Annotated[Many[OrText[Scope]], Meta(min_length=1, max_length=MAX_NAMES)]
Clearance = Annotated[Tag | None, Meta(description="The highest level to reach. At most the admin's own.")]
Proofs = Annotated[Many[OrText[Scheme]], Meta(max_length=MAX_NAMES)]


class OfRun(Request[A], frozen=True):
    run: str

    def __post_init__(self) -> None:
        if not (isinstance(self.run, str) and RUN_ID.fullmatch(self.run)):
            raise no_such_run(str(self.run))


class OfDocument(Request[A], frozen=True, kw_only=True):
    document: Annotated[Json, Meta(description="A workflow document, as JSON.")] = None
    sources: Sources | None = None


class Filtered(Request[A], frozen=True, kw_only=True):
    status: OrText[Status] | None = None
    live: Annotated[bool, Meta(description="Only runs that have not ended.")] = False
    workflow: Tag | None = None
    label: Tag | None = None
    search: Annotated[Tag, Meta(description="A part of the label, in either case.")] | None = None
    correlation: Tag | None = None
    key: Annotated[Tag, Meta(description="The one that it was started with.")] | None = None
    attributes: Annotated[dict[Tag, str | bool | int | float], Meta(max_length=MAX_NAMES)] | None = None
    initiator: Tag | None = None
    since: Annotated[Moment, Meta(description="Started then or later.")] | None = None
    until: Annotated[Moment, Meta(description="Started before then.")] | None = None

    def filters(self) -> dict[str, Any]:
        """Those that are given."""
        given = {name: getattr(self, name) for name in Filtered.__struct_fields__}
        return {name: value for name, value in given.items() if value}


class MockFile(Struct, frozen=True, forbid_unknown_fields=True):
    """Mocks for every effect of a run."""

    text: Annotated[str, Meta(max_length=MAX_MOCK, description="YAML or JSON.")]
    name: Annotated[Tag, Meta(description="For the faults that are found in it.")] = "mock"


@operation("start", Scope.DRIVE, "POST /v1/runs")
class Start(OfDocument[Run], frozen=True, kw_only=True):
    """Start a run of a published `workflow`. Only an admin may give a `document` or `sources` instead."""

    workflow: Tag | None = None
    input: Json = None
    key: (
        Annotated[str, Meta(min_length=1, max_length=MAX_KEY, description="A repeat gives the first run.")]
        | None
    ) = None
    label: Tag | None = None
    correlation: Tag | None = None
    notify_status: bool = False
    notify_variables: Tags = ()
    traceparent: Traceparent | None = None
    hops: Annotated[int, Meta(ge=0, le=1000, description="Meshes that its parents have crossed.")] = 0
    mock: Annotated[MockFile | None, Meta(description="Only for an admin.")] = None
    anonymous: Anonymous = False
    rerun_by: Annotated[
        tuple[Tag, ...],
        Meta(max_length=MAX_RERUN_BY, description="Asserted names of who reran its parent on another mesh."),
    ] = ()


@operation("rerun", Scope.ADMIN, "POST /v1/runs/{run}/rerun")
class Rerun(OfRun[Run], frozen=True, kw_only=True):
    """Run an ended run again, reusing its results but for `node` and what follows it. Needs `drive` too."""

    node: NodeName | None = None
    workflow: Tag | None = None
    document: Annotated[Json, Meta(description="A workflow document, as JSON.")] = None
    sources: Sources | None = None
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY)] | None = None
    again: Annotated[bool, Meta(description="Even if the run has been rerun before.")] = False
    anonymous: Anonymous = False


@operation("pause", Scope.ADMIN, "POST /v1/runs/{run}/pause")
class Pause(OfRun[Run], frozen=True):
    """Let no further step of a `run` or of its children begin, and get it. Raises `NotFound`."""


@operation("get", Scope.READ, "GET /v1/runs/{run}", personal=True)
class GetRun(OfRun[Run], frozen=True):
    """Get a `run`, with its live steps or, once it has ended, its output or error.

    Raises `NotFound`.
    """


@operation("wait", Scope.READ, "GET /v1/runs/{run}/wait", lingers=True, personal=True)
class Wait(OfRun[Run], frozen=True, kw_only=True):
    """Wait for a run to end. After `timeout` seconds, get it as it stands."""

    timeout: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 30


@operation("follow", Scope.READ, "GET /v1/runs/{run}/events", Media.EVENTS, lingers=True, personal=True)
class Follow(OfRun[Stream[views.Event]], frozen=True, kw_only=True):
    """Follow a `run`: each entry past the `seq` `after` as it is written, then the run as it ended.

    With `replies`, the pieces of its models' replies come between the entries. Raises `NotFound`.
    """

    after: Annotated[int, Meta(ge=-1, description="The last `seq` that you have.")] = -1
    replies: Annotated[bool, Meta(description="Also what models write, as they write it.")] = False


@operation("runs", Scope.READ, "GET /v1/runs", personal=True)
class ListRuns(Filtered[views.Page], frozen=True, kw_only=True):
    """Get a page of up to `limit` runs that pass every filter, newest first, going on from a `cursor`.

    The filters are `status`, `live`, `workflow`, `label`, `search`, `correlation`, `key`, `attributes`,
    `initiator`, `since` and `until`. A page may be short, or empty, and still have a cursor. With `errors`,
    a run that is held, or has ended without completing, comes as `get` gives it.
    """

    errors: bool = False
    limit: Limit = 50
    cursor: Cursor | None = None


@operation("incidents", Scope.READ, "GET /v1/incidents")
class ListIncidents(Filtered[views.Page], frozen=True, kw_only=True):
    """Get up to `limit` runs that need an operator, with their held steps, going on from a `cursor`.

    The run, or one above it, must pass the filters of `runs`: `status`, `live`, `workflow`, `label`,
    `search`, `correlation`, `key`, `attributes`, `initiator`, `since` and `until`.
    """

    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    cursor: Cursor | None = None


@operation("unplaced", Scope.READ, "GET /v1/unplaced")
class ListUnplaced(Request[views.Page], frozen=True, kw_only=True):
    """Get up to `limit` runs with their steps that no live cell can run, going on from a `cursor`."""

    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    cursor: Cursor | None = None


@operation("variables", Scope.READ, "GET /v1/runs/{run}/variables", personal=True)
class GetVariables(OfRun[dict[str, Json]], frozen=True):
    """Get the variables of a `run`, by name. Raises `NotFound`."""


@operation("set_variable", Scope.DRIVE, "POST /v1/runs/{run}/variables")
class SetVariable(OfRun[None], frozen=True):
    """Set the variable `name` of a `run` to `value`. Raises `NotFound`, or `Conflict` if it has ended."""

    name: Tag
    value: Json


@operation("journal", Scope.READ, "GET /v1/runs/{run}/journal", Media.LINES, personal=True)
class GetJournal(OfRun[Stream[views.Entry]], frozen=True):
    """Get the entries of a `run` so far, as stored: `verify` checks them. Raises `NotFound`."""


@operation("export", Scope.READ, "GET /v1/runs/{run}/bundle", Media.BYTES, personal=True)
class Export(OfRun[Stream[bytes]], frozen=True, kw_only=True):
    """Stream the bytes of a bundle of a `run` and its children, for `cellmesh verify`.

    With `wait`, up to 5 s go to a new checkpoint of the ledger if that anchors the run. Raises `NotFound`, or
    `Conflict` if no cell has taken the run yet.
    """

    wait: bool = True


@operation("cancel", Scope.DRIVE, "POST /v1/runs/{run}/cancel")
class Cancel(OfRun[Run], frozen=True):
    """Cancel a `run` and its children, and get it. One that is ending is left alone. Raises `NotFound`."""


@operation("resume", Scope.ADMIN, "POST /v1/runs/{run}/resume")
class Release(OfRun[Run], frozen=True, kw_only=True):
    """Resume a `run`, and get it: end its pause unless `keep_paused`, and release it from a hold.

    A release also frees the children that a restore holds. Raises `NotFound`.
    """

    keep_paused: bool = False


@operation("resolve", Scope.ADMIN, "POST /v1/runs/{run}/resolve")
class Resolve(OfRun[None], frozen=True, kw_only=True):
    """Say what to do about an incident. Name its `attempt` or `incident`, and no later one is touched."""

    action: OrText[Action]
    node: NodeName | None = None
    output: Json = None
    attempt: Annotated[int, Meta(ge=0, description="Of the held step that you saw.")] | None = None
    incident: Annotated[int, Meta(ge=0, description="Of that step too.")] | None = None


@operation("signal", Scope.DRIVE, "POST /v1/runs/{run}/signals")
class Signal(OfRun[None], frozen=True):
    """Give a `message` and an `outcome` to the `inbox` step of a `run` that has `link: true`.

    `node` chooses among several, and `context` must match the step's. Raises `NotFound`, or `Conflict` if no
    such step waits.
    """

    message: Json = None
    node: NodeName | None = None
    outcome: Tag | None = None
    context: Json = None


@operation("ballot", Scope.DRIVE, "GET /v1/runs/{run}/ballot", personal=True)
class GetBallot(OfRun[views.Ballot], frozen=True, kw_only=True):
    """Get what a person must sign to vote on an approval."""

    node: NodeName | None = None


@operation("vote", Scope.DRIVE, "POST /v1/runs/{run}/votes", personal=True)
class Vote(OfRun[None], frozen=True, kw_only=True):
    """Vote on an approval, as the person whom the call proves. A `signed` vote holds its own remarks."""

    vote: Literal["approved", "rejected"]
    node: NodeName | None = None
    comment: Comment = ""
    answers: Json = None
    signed: SignedVote | None = None
    shown: Annotated[Tag | None, Meta(description="Of the approval that the person saw.")] = None
    attempt: Annotated[int | None, Meta(description="Of that approval too.")] = None


class OfHandle(Request[A], frozen=True):
    handle: Tag
    context: Annotated[Json, Meta(description="What you take the step to be about, key by key.")] = None


@operation("view_step", Scope.DRIVE, "POST /v1/steps/view")
class ViewStep(OfHandle[views.StepView], frozen=True):
    """Get what to show for the step with this `handle`, if `context` fits it. Raises `NotFound`."""


@operation("access_step", Scope.DRIVE, "POST /v1/steps/access")
class AccessStep(OfHandle[views.Answer], frozen=True):
    """Ask whether this person, with this context, could resume a step. Nothing changes."""


@operation("resume_step", Scope.DRIVE, "POST /v1/steps/resume")
class ResumeStep(OfHandle[views.Answer], frozen=True, kw_only=True):
    """Resume a waiting step. `data` is a link's message, or the answers of a vote."""

    outcome: Tag | None = None
    data: Json = None
    comment: Comment = ""
    signed: SignedVote | None = None


@operation("send", Scope.DRIVE, "POST /v1/messages")
class Send(Request[views.Sent], frozen=True, kw_only=True):
    """Add a message to an agent's inbox. One with the `id` of an earlier one is dropped."""

    agent: Tag
    message: Json
    id: Tag | None = None
    clearance: Annotated[Tag | None, Meta(description="Its level. Default: the mesh's lowest.")] = None


@operation("definitions", Scope.READ, "GET /v1/workflows")
class ListDefinitions(Request[list[views.Definition]], frozen=True):
    """List the published workflows that the live cells could run, or else `all`, with their inputs."""

    all: bool = False


@operation("publish", Scope.ADMIN, "POST /v1/workflows")
class Publish(OfDocument[views.Definition], frozen=True):
    """Publish a workflow under its name. Runs that have started keep what they started with."""


@operation("sources", Scope.ADMIN, "GET /v1/workflows/sources")
class GetSources(Request[list[str]], frozen=True, kw_only=True):
    """Get a published workflow as it is pinned, then all that it includes."""

    name: Tag


@operation("publish_contract", Scope.ADMIN, "POST /v1/contracts")
class PublishContract(Request[None], frozen=True):
    """Publish `terms`, the settings of a `contract` node, under a `name`. Raises `Invalid`."""

    name: Tag
    terms: Json


@operation("contract", Scope.ADMIN, "GET /v1/contracts")
class GetContract(Request[dict[str, Json]], frozen=True, kw_only=True):
    """Get the terms of a published contract."""

    name: Tag


@operation("callers", Scope.ADMIN, "GET /v1/callers")
class ListCallers(Request[list[views.Caller]], frozen=True):
    """List the tenant's callers, by name."""


class OfCaller(Request[A], frozen=True):
    name: CallerName


class OfReturning(OfCaller[A], frozen=True, kw_only=True):
    presence_return: Annotated[str | None, Meta(description="Where people return to after consenting.")] = (
        None
    )
    presence_seconds: Annotated[int, Meta(ge=0, le=366 * 86_400)] | None = None
    clearance: Clearance = None

    def __post_init__(self) -> None:
        if isinstance(self.presence_return, str):
            browser_address(self.presence_return, "presence_return")


@operation("add_caller", Scope.ADMIN, "POST /v1/callers")
class AddCaller(OfReturning[views.Credentials], frozen=True, kw_only=True):
    """Add a caller by `name`, and get its secret, which is shown only here. Raises `Conflict` if it exists.

    `scopes` say what it may do, `proofs` how it may speak for people, `identity_scheme` what their names
    mean, and `presence_return` where they return to after consenting. Without `consent` they are not asked.
    An unused presence key lasts for `presence_seconds` or, with 0, as the cells' config says. It reaches
    as high as you do, or a lower `clearance`.
    """

    scopes: Scopes = (Scope.READ, Scope.DRIVE)
    proofs: Proofs = ()
    identity_scheme: Tag = ACCOUNT
    consent: bool = True


@operation("change_caller", Scope.ADMIN, "PATCH /v1/callers/{name}")
class ChangeCaller(OfReturning[views.Caller], frozen=True, kw_only=True):
    """Change the caller `name`, from its next call on, and get it. Raises `NotFound`.

    `scopes`, `proofs`, `identity_scheme`, `presence_return`, `presence_seconds`, `consent` and
    `clearance` are as in `add_caller`. What is left out stays.
    """

    scopes: Scopes | None = None
    proofs: Proofs | None = None
    identity_scheme: Tag | None = None
    consent: bool | None = None


@operation("rotate_secret", Scope.ADMIN, "POST /v1/callers/{name}/secret")
class RotateSecret(OfCaller[views.Credentials], frozen=True):
    """Get a new secret for the caller `name`. The old one and its tokens stop at once. Raises `NotFound`."""


@operation("remove_caller", Scope.ADMIN, "DELETE /v1/callers/{name}")
class RemoveCaller(OfCaller[None], frozen=True):
    """Remove the caller `name`. Its tokens stop at once, and its runs go on. Raises `NotFound`."""


class OfPerson(Request[A], frozen=True):
    name: Tag


@operation("people", Scope.ADMIN, "GET /v1/people")
class ListPeople(Request[list[views.Person]], frozen=True):
    """List the tenant's people."""


@operation("save_person", Scope.ADMIN, "POST /v1/people")
class SavePerson(OfPerson[views.Person], frozen=True, kw_only=True):
    """Add the person `name` or change their `roles`, `blocked`, `scopes` or `clearance`, and get them.

    The rest stays, but for a clearance that is above your own.
    """

    roles: Tags | None = None
    blocked: bool | None = None
    scopes: Annotated[Many[OrText[Scope]], Meta(max_length=MAX_NAMES)] | None = None
    clearance: Clearance = None


@operation("remove_person", Scope.ADMIN, "DELETE /v1/people")
class RemovePerson(OfPerson[None], frozen=True):
    """Remove the person `name` from the tenant. Raises `NotFound`."""


@operation("sign_in_link", Scope.ADMIN, "POST /v1/people/links")
class MakeSignInLink(OfPerson[views.SignInLink], frozen=True, kw_only=True):
    """Get a link that signs the person `name` in once within `seconds`. Raises `NotFound`."""

    seconds: Annotated[int, Meta(ge=1, le=MAX_LINK_SECONDS)] = LINK_SECONDS


@operation("me", Scope.READ, "GET /v1/me", personal=True)
class GetMe(Request[views.Me], frozen=True):
    """Ask who makes this call, and for whom."""


@operation("approvals", Scope.READ, "GET /v1/approvals", personal=True)
class ListApprovals(Request[views.Approvals], frozen=True, kw_only=True):
    """Get about `limit` open approvals on which the proven person may vote, going on from a `cursor`.

    With `any_proof` it also gives those that need a stronger proof than the call's. A run's are never split
    over pages. Raises `Unproven` if the call is for nobody.
    """

    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    cursor: Cursor | None = None
    any_proof: bool = False


@operation("approval", Scope.READ, "GET /v1/runs/{run}/approval", personal=True)
class GetApproval(OfRun[views.Approval], frozen=True, kw_only=True):
    """Get an approval of a `run`, open or closed, with its votes and how it ended. Raises `NotFound`.

    It is the latest that fits `node`, `attempt` and `shown`.
    """

    node: NodeName | None = None
    attempt: Annotated[int, Meta(ge=1)] | None = None
    shown: Tag | None = None


@operation("redeem_presence", Scope.READ, "POST /v1/presence/redeem")
class RedeemPresence(Request[views.PresenceKey], frozen=True):
    """Trade the one-time `code` with which a person came back from `/presence` for a key.

    Use it with `acting_for(Proof.presence(key))`. Raises `Unproven` for a used or old code.
    """

    code: Tag


@operation("presence_status", Scope.READ, "POST /v1/presence/status")
class GetPresence(Request[views.Presence], frozen=True):
    """Ask whom a presence `key` proves, and for how long, without extending it. Raises `ProofExpired`."""

    key: Tag


def no_such_run(run: str) -> NotFound:
    return NotFound(f"there is no run {run[:64]!r}, or it is not yours to see", "run")
