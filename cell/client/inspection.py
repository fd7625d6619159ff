"""Requests and answers for looking into a run, and at the cells that could run it."""

from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import Request, operation
from cellmesh.cell.client.requests import MAX_PATH_TEXT, OfDocument, OfRun
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.code import Code
from cellmesh.journal.records import Kind
from cellmesh.placement.explain import Reason
from cellmesh.placement.ladder import Requirements, Rung


class GraphEdge(Struct, frozen=True, omit_defaults=True):
    source: str
    target: str
    case: str | None = None
    when: str | None = None


class GraphNode(Struct, frozen=True, omit_defaults=True):
    id: str
    type: str
    address: str
    """A JSON Pointer to it in the document."""
    description: str = ""
    body: "RunGraph | None" = None


class RunGraph(Struct, frozen=True):
    """A workflow, or the body of one of its nodes."""

    nodes: list[GraphNode]
    edges: list[GraphEdge]


class Payload(Struct, frozen=True):
    """The input or output of an entry."""

    seq: int
    kind: Kind
    text: str | None
    """Indented JSON. Null if it was redacted."""
    cut: bool = False
    """The text is only its beginning. The bundle has all of it."""


class TranscriptCall(Struct, frozen=True):
    name: str
    arguments: str
    """As the model wrote them."""


class TranscriptMessage(Struct, frozen=True):
    role: str
    text: str
    calls: list[TranscriptCall]


class Transcript(Struct, frozen=True, kw_only=True):
    """The latest messages of an agent's conversation. A long text is cut, and says so."""

    messages: list[TranscriptMessage]
    earlier: int
    """How many messages come before these."""
    awaited: str | None
    """The path of the last turn, if it has no reply."""
    redacted: bool


class RerunPoint(Struct, frozen=True, kw_only=True):
    """How the work of a run can be done again."""

    run: str
    """The one to rerun: the run itself, or the topmost above a child."""
    node: str | None
    """For a child, the step of `run` that leads to it."""
    latest: str | None = None
    """The latest rerun of this work. Another one needs `again`."""
    refusal: str | None = None
    """Why a rerun would be refused, whichever node it starts from."""


class CellFit(Struct, frozen=True):
    """How one cell does on each rung."""

    name: str
    excluded: Rung | None
    reasons: list[Reason]


class Ruling(Struct, frozen=True):
    """The ladder's choice for one thing that a node needs. The best cell is first."""

    offer: str | None
    """Null for a node that only decides, and so stays on the run's coordinator."""
    need: Requirements
    summary: str
    decided_by: Rung | None
    cells: list[CellFit]


class Verification(Struct, frozen=True, kw_only=True):
    """What replay made of a run."""

    verdict: str
    problem: str | None
    anchored: bool
    runs: int
    entries: int
    signers: list[str]
    provers: list[str]
    """The cells and people whose receipts and votes were checked."""
    unchecked: int
    """Decisions that follow a redacted payload."""
    on_word: list[str]
    """What only a coordinator signed."""


class LiveCell(Struct, frozen=True, kw_only=True):
    """A cell that holds a lease. Its topology and clearance are those of its certificate."""

    name: str
    url: str | None
    """Null for an embedded cell."""
    draining: bool
    lease: str
    runs: int
    """That it coordinates under this lease."""
    busy: int
    slots: int
    topology: dict[str, str]
    clearance: str
    gpu: bool
    cost: float
    models: list[str]
    data: list[str]
    offers: list[str]
    code: dict[str, Code] = {}
    """Of its skills, by offer."""


@operation("graph", Scope.READ, "GET /v1/runs/{run}/graph", personal=True)
class GetGraph(OfRun[RunGraph], frozen=True):
    """Get the nodes and edges of the document that a `run` pinned, with their bodies. Raises `NotFound`."""


@operation("payloads", Scope.READ, "GET /v1/runs/{run}/payloads", personal=True)
class GetPayloads(OfRun[list[Payload]], frozen=True):
    """Get the latest payloads of a `node` of a `run`, or else of the run itself. Raises `NotFound`."""

    node: Annotated[str, Meta(max_length=MAX_PATH_TEXT, description="As in the step's entries.")] = ""


@operation("transcript", Scope.READ, "GET /v1/runs/{run}/transcript", personal=True)
class GetTranscript(OfRun[Transcript], frozen=True):
    """Get the conversation so far of the agent at the path `node` of a `run`. Raises `NotFound`."""

    node: Annotated[str, Meta(min_length=1, max_length=MAX_PATH_TEXT)]


@operation("rerun_point", Scope.READ, "GET /v1/runs/{run}/rerun")
class GetRerunPoint(OfRun[RerunPoint], frozen=True):
    """Say which run to rerun for the work of a `run`, or why none can be. Raises `NotFound`."""


@operation("explain", Scope.ADMIN, "GET /v1/runs/{run}/placement")
class Explain(OfRun[list[Ruling]], frozen=True):
    """Say which live cell would now get the node at an `address` of a `run`, and why. Raises `NotFound`."""

    address: Annotated[str, Meta(min_length=1, max_length=MAX_PATH_TEXT, description="From the run's graph.")]


@operation("explain_document", Scope.ADMIN, "POST /v1/placement")
class ExplainDocument(OfDocument[list[Ruling]], frozen=True, kw_only=True):
    """Say which of the live cells would get a node of a document, if it were published, and why."""

    node: Annotated[str, Meta(min_length=1, max_length=MAX_PATH_TEXT, description="A node's id.")]


@operation("verify", Scope.READ, "GET /v1/runs/{run}/verdict", personal=True)
class Verify(OfRun[Verification], frozen=True):
    """Get this cell's verdict on a `run`. An auditor checks the bundle instead. Raises `NotFound`."""


@operation("cells", Scope.ADMIN, "GET /v1/cells")
class ListCells(Request[list[LiveCell]], frozen=True):
    """List the live cells, with their load and leases. They serve every tenant."""
