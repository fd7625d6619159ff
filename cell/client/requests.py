"""What the operations take. A request's docstring describes its operation in the OpenAPI document."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import Invalid, NotFound
from cellmesh.cell.client.views import Scope
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl.load import MAX_DOCUMENTS
from cellmesh.dsl.values import Json, NotJson, is_one_line, plain
from cellmesh.executors.details import Scheme

MAX_KEY = 128
MAX_TAG = 255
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
Tags = Annotated[tuple[Tag, ...], Meta(max_length=MAX_NAMES)]
NodeName = Annotated[
    str, Meta(min_length=1, max_length=MAX_PATH_TEXT, description="A node's id, or its path.")
]
Moment = Annotated[datetime, Meta(tz=True)]
Cursor = Annotated[str, Meta(pattern=f"^{RUN_ID.pattern}$", description="From the page before.")]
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
    bool, Meta(description="If false, a document with a `two_person` approval is refused without a person.")
]
CallerName = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Scopes = Annotated[tuple[Scope, ...], Meta(min_length=1, max_length=MAX_NAMES)]
Proofs = Annotated[tuple[Scheme, ...], Meta(max_length=MAX_NAMES)]


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    prose: ClassVar[tuple[str, ...]] = ("comment", "sources")
    opaque: ClassVar[tuple[str, ...]] = ("key", "label", "correlation", "id")
    """One line of any text. All other text is a name, and so must be printable."""


class OfRun(Request, frozen=True, kw_only=True):
    run: str

    def __post_init__(self) -> None:
        if not (isinstance(self.run, str) and RUN_ID.fullmatch(self.run)):
            raise no_such_run(str(self.run))


class OfDocument(Request, frozen=True, kw_only=True):
    document: Annotated[Json, Meta(description="A workflow document, as JSON.")] = None
    sources: Sources | None = None


class MockFile(Struct, frozen=True, forbid_unknown_fields=True):
    """Stand-ins for every effect of a run."""

    text: Annotated[str, Meta(max_length=MAX_MOCK, description="YAML or JSON.")]
    name: Annotated[Tag, Meta(description="For the faults that are found in it.")] = "mock"


class Start(OfDocument, frozen=True, kw_only=True):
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
    anonymous: Anonymous = True
    rerun_by: Annotated[
        tuple[Tag, ...],
        Meta(max_length=MAX_RERUN_BY, description="Asserted names of who reran its parent on another mesh."),
    ] = ()


class Rerun(OfRun, frozen=True, kw_only=True):
    """Run an ended run again, reusing its results but for `node` and what follows it. Needs `drive` too."""

    node: NodeName | None = None
    workflow: Tag | None = None
    document: Annotated[Json, Meta(description="A workflow document, as JSON.")] = None
    sources: Sources | None = None
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY)] | None = None
    again: Annotated[bool, Meta(description="Even if the run has been rerun before.")] = False
    anonymous: Anonymous = True


class Pause(OfRun, frozen=True, kw_only=True):
    """Let no further step of a run or of its children begin, until it is resumed or cancelled."""


class GetRun(OfRun, frozen=True, kw_only=True):
    """Get a run, with its live steps or, once it has ended, its output or error."""


class Wait(OfRun, frozen=True, kw_only=True):
    """Wait for a run to end. After `timeout` seconds, get it as it stands."""

    timeout: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 30


class Follow(OfRun, frozen=True, kw_only=True):
    """Follow a run: each entry of its journal as it is written, and then the run as it ended."""

    after: Annotated[int, Meta(ge=-1, description="The last `seq` that you have.")] = -1


class ListRuns(Request, frozen=True, kw_only=True):
    """List runs, newest first. A page may be short, or empty, and still have a cursor."""

    status: Status | None = None
    live: Annotated[bool, Meta(description="Only runs that have not ended.")] = False
    workflow: Tag | None = None
    label: Tag | None = None
    correlation: Tag | None = None
    initiator: Tag | None = None
    since: Moment | None = None
    until: Moment | None = None
    limit: Limit = 50
    cursor: Cursor | None = None


class ListIncidents(Request, frozen=True, kw_only=True):
    """List the runs that need an operator, each with its held steps."""

    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    cursor: Cursor | None = None


class GetVariables(OfRun, frozen=True, kw_only=True):
    """Get a run's variables."""


class SetVariable(OfRun, frozen=True, kw_only=True):
    """Set a variable of a live run."""

    name: Tag
    value: Json


class GetJournal(OfRun, frozen=True, kw_only=True):
    """Get a run's entries so far, one to a line. They are shown as stored: `verify` checks them."""


class Export(OfRun, frozen=True, kw_only=True):
    """Get a bundle of a run and its children, for `cellmesh verify`."""


class Cancel(OfRun, frozen=True, kw_only=True):
    """Cancel a run and its children. A run that has ended, or is ending, is left as it is."""


class Release(OfRun, frozen=True, kw_only=True):
    """End a pause, and let cells try again a run that was held because it could not be loaded."""

    keep_paused: bool = False


class Resolve(OfRun, frozen=True, kw_only=True):
    """Say what to do about an incident."""

    action: Action
    node: NodeName | None = None
    output: Json = None


class Signal(OfRun, frozen=True, kw_only=True):
    """Give a message to an `inbox` step with `link: true`."""

    node: NodeName | None = None
    message: Json = None
    outcome: Tag | None = None
    context: Json = None


class GetBallot(OfRun, frozen=True, kw_only=True):
    """Get what a person must sign to vote on an approval."""

    node: NodeName | None = None


class Vote(OfRun, frozen=True, kw_only=True):
    """Vote on an approval, as the person whom the call proves. A `signed` vote holds its own remarks."""

    vote: Literal["approved", "rejected"]
    node: NodeName | None = None
    comment: Comment = ""
    answers: Json = None
    signed: SignedVote | None = None
    shown: Annotated[Tag | None, Meta(description="Of the approval that the person saw.")] = None


class OfHandle(Request, frozen=True, kw_only=True):
    handle: Tag
    context: Annotated[Json, Meta(description="What you take the step to be about, key by key.")] = None


class ViewStep(OfHandle, frozen=True, kw_only=True):
    """View a waiting step."""


class AccessStep(OfHandle, frozen=True, kw_only=True):
    """Ask whether this person, with this context, could resume a step. Nothing changes."""


class ResumeStep(OfHandle, frozen=True, kw_only=True):
    """Resume a waiting step. `data` is a link's message, or the answers of a vote."""

    outcome: Tag | None = None
    data: Json = None
    comment: Comment = ""
    signed: SignedVote | None = None


class Send(Request, frozen=True, kw_only=True):
    """Add a message to an agent's inbox. One with the `id` of an earlier one is dropped."""

    agent: Tag
    message: Json
    id: Tag | None = None


class ListDefinitions(Request, frozen=True, kw_only=True):
    """List the workflows that a start would accept now, with their inputs."""


class Publish(OfDocument, frozen=True, kw_only=True):
    """Publish a workflow under its name. Runs that have started keep what they started with."""


class GetSources(Request, frozen=True, kw_only=True):
    """Get a published workflow as it is pinned, then all that it includes."""

    name: Tag


class PublishContract(Request, frozen=True, kw_only=True):
    """Publish a contract: the settings of a `contract` node."""

    name: Tag
    terms: Json


class GetContract(Request, frozen=True, kw_only=True):
    """Get the terms of a published contract."""

    name: Tag


class ListCallers(Request, frozen=True, kw_only=True):
    """List the tenant's callers."""


class OfCaller(Request, frozen=True, kw_only=True):
    name: CallerName


class OfReturning(OfCaller, frozen=True, kw_only=True):
    presence_return: Annotated[str | None, Meta(description="Where people return to after consenting.")] = (
        None
    )

    def __post_init__(self) -> None:
        if isinstance(self.presence_return, str):
            browser_address(self.presence_return, "presence_return")


class AddCaller(OfReturning, frozen=True, kw_only=True):
    """Add a caller to the tenant. Its secret is in this answer and nowhere else."""

    scopes: Scopes = (Scope.READ, Scope.DRIVE)
    proofs: Proofs = ()
    identity_scheme: Tag = ACCOUNT


class ChangeCaller(OfReturning, frozen=True, kw_only=True):
    """Change what a caller may do, from its next call on. What is left out stays."""

    scopes: Scopes | None = None
    proofs: Proofs | None = None
    identity_scheme: Tag | None = None


class RotateSecret(OfCaller, frozen=True, kw_only=True):
    """Give a caller a new secret. The old one and its tokens stop at once."""


class RemoveCaller(OfCaller, frozen=True, kw_only=True):
    """Remove a caller. Its tokens stop at once, and its runs go on."""


class ListPeople(Request, frozen=True, kw_only=True):
    """List the tenant's people."""


class SavePerson(Request, frozen=True, kw_only=True):
    """Add a person to the tenant, or change one. What is left out stays."""

    name: Tag
    roles: Tags | None = None
    blocked: bool | None = None
    scopes: Annotated[tuple[Scope, ...], Meta(max_length=MAX_NAMES)] | None = None


class RemovePerson(Request, frozen=True, kw_only=True):
    """Remove a person from the tenant."""

    name: Tag


class MakeSignInLink(Request, frozen=True, kw_only=True):
    """Make a link that signs a person in once, where their tenant has no OpenID provider."""

    name: Tag
    seconds: Annotated[int, Meta(ge=1, le=MAX_LINK_SECONDS)] = LINK_SECONDS


class GetMe(Request, frozen=True, kw_only=True):
    """Ask who makes this call, and for whom."""


class ListApprovals(Request, frozen=True, kw_only=True):
    """List the open approvals on which the proven person may vote. A run's are never split over pages."""

    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    cursor: Cursor | None = None


class RedeemPresence(Request, frozen=True, kw_only=True):
    """Trade the one-time code with which a person came back from `/presence` for a key."""

    code: Tag


class GetPresence(Request, frozen=True, kw_only=True):
    """Ask whom a presence key proves, and for how long. This does not extend it."""

    key: Tag


Q = TypeVar("Q", bound=Request)
_FIELD = re.compile(r"at `\$\.(\w+)|field `(.*)`$")


def no_such_run(run: str) -> NotFound:
    return NotFound(f"there is no run {run[:64]!r}: `cellmesh runs` lists them", "run")


def parse(kind: type[Q], given: Mapping[str, object], *, from_text: bool = False) -> Q:
    """The one check of every request, from Python, from JSON or from a query. Raises `Invalid`."""
    free = _json_fields(kind)
    fields: dict[str, object] = {}
    for name, value in given.items():
        try:
            fields[name] = plain(value) if name in free or isinstance(value, str | tuple | list) else value
        except NotJson as error:
            raise Invalid(f"{name}: {error}", name) from None
        if name not in free and name not in kind.prose:
            texts = value if isinstance(value, tuple | list) else (value,)
            fits = is_one_line if name in kind.opaque else str.isprintable
            if not all(fits(text) for text in texts if isinstance(text, str)):
                raise Invalid(f"{name[:MAX_TAG]} must be printable text", name[:MAX_TAG])
    try:
        return msgspec.convert(fields, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        found = _FIELD.search(str(error))
        field = (found and (found[1] or found[2])[:MAX_TAG]) or None
        cause = str(error).partition(" - at `")[0][:500]
        raise Invalid(f"{field}: {cause}" if field else cause, field) from None


def checked(request: Q) -> Q:
    """A struct's constructor checks nothing."""
    return parse(type(request), msgspec.structs.asdict(request))


@cache
def _json_fields(kind: type[Request]) -> frozenset[str]:
    def bare(annotation: Any) -> Any:
        return annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation

    return frozenset(field.name for field in msgspec.structs.fields(kind) if bare(field.type) is Any)
