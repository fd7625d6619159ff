"""A checked workflow, and what a node type tells the loader about itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, ClassVar, NewType, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from cellmesh.dsl.expr import Expression, Template, Timestamp
from cellmesh.dsl.faults import Fault, quoted
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json

Duration = NewType("Duration", int)
"""Milliseconds. A document writes `30s`, `5m`, `2d`."""

Time: TypeAlias = Duration | Timestamp | Template
"""How long to wait, or until when, or an expression for either. Read it with `deadlines.deadline`."""

Address: TypeAlias = tuple[str, ...]
"""Of a node or a body, and unique in its workflow: the keys that lead to it from the top of the document."""

OK = "ok"
ERROR = "error"
TIMEOUT = "timeout"
DEFAULT = "default"
MAX_CASE = 255
EXPRESSION = "expression"
"""The type of the failure of an expression."""
FINALLY = "finally"

MAX_CONCURRENCY = 1000


class Sees(Struct, frozen=True):
    """`Annotated` on a setting whose expressions, or whose body, may read these extra names."""

    names: tuple[str, ...]


class Concurrent(Struct, frozen=True):
    """`Annotated` on a body or inline node whose passes overlap, so that `set` in it is a fault."""


class OfType(Struct, frozen=True):
    """`Annotated` on an inline node that is always of this type, and need not say so."""

    name: str
    settings: type[Settings] | None = None
    """In place of the type's own, from which they derive."""
    named_by: str | None = None
    """The node is written as only the value of this key, which is also its id."""


class OneOrMany(Struct, frozen=True):
    """`Annotated` on a list of which a single item may be written without the list."""


class AfterNode(Struct, frozen=True):
    """`Annotated` on what is evaluated once its node has ended, and so sees that node and `output`."""


class Computable(Struct, frozen=True):
    """`Annotated` on a setting that may be written as `${{ }}`. Read it only from `convert.computed`."""


class Outcomes(Struct, frozen=True):
    """What an edge's `case` may name, beside `error` and `timeout`."""

    good: tuple[str, ...] | None = (OK,)
    """None: any value, and `default` for the rest."""
    bad: tuple[str, ...] = ()
    needs_case: bool = False


class Merge(Struct, frozen=True):
    """How a node merges alternatives. A node without one needs every incoming edge taken."""

    count: int | None
    """Start once this many edges are taken. None: once all are decided, unless one is blocked."""
    cancel_rest: bool = False


class Include(Struct, frozen=True):
    """Something published or in another file that the loader resolves and pins."""

    key: str
    """The setting that names it."""
    name: str
    contract: bool = False
    """A contract, found later in `Workflow.contracts`. Otherwise a workflow, in `Workflow.subgraphs`."""


class Repeats(StrEnum):
    """Where an effect can use its effect key. Elsewhere `on_crash` is `hold`, unless it is written."""

    SAFE = "safe"
    BUILT_IN = "built_in"
    """Only if both attempts are on cells that serve it from the mesh's own files."""
    UNSAFE = "unsafe"


class Settings(Struct, frozen=True, kw_only=True):
    """The keys of one node type.

    The loader and the JSON Schema are both driven by the fields' annotations: plain JSON types, enums,
    structs, `Duration`, `Time`, `Expression`, `Template`, `Schema`, `Graph` (a body) and `Node` (inline).
    """

    takes_input: ClassVar[bool] = False
    inline: ClassVar[bool] = False
    """Whether it may serve as `compensate` or as the `do` of `remind`."""
    heartbeats: ClassVar[bool] = False
    """Whether it takes `heartbeat`."""
    waits: ClassVar[bool] = False
    """Whether it takes `remind`."""
    passes_results_on: ClassVar[bool] = False
    """Whether its own effects are given what the inline nodes in its settings return."""

    def faults(self) -> Iterator[tuple[str, str]]:
        """(key, message) for each rule that spans several settings and is broken."""
        return iter(())

    def slips(self) -> Iterator[tuple[str, str]]:
        """As `faults`, for what can run but is never meant. A pinned document may have these."""
        return iter(())

    def outcomes(self) -> Outcomes:
        return Outcomes()

    def pauses(self) -> bool:
        """Whether it always waits for a person, a message or a time."""
        return False

    def repeats(self) -> Repeats:
        return Repeats.SAFE

    def merge(self) -> Merge | None:
        return None

    def includes(self) -> tuple[Include, ...]:
        return ()

    def writes(self) -> tuple[str, ...]:
        """Variables that something outside the document may set from what the node was given."""
        return ()

    def checks(self) -> Settings | None:
        """The settings by which it decides whether the run may go on, if it is a control."""
        return None

    def sources(self) -> tuple[object, ...]:
        """The settings that its output is made from, beside its `input`."""
        return astuple(self)

    def required_code(self) -> tuple[str, ...]:
        """Digests, versions or releases, of which the code of each skill that it calls must be one."""
        return ()

    def has_handle(self) -> bool:
        """Whether other nodes of its graph, or of bodies inside that, may read `handles.ID`."""
        return False


class End(StrEnum):
    FAILED = "failed"
    REFUSED = "refused"


class OnCrash(StrEnum):
    RERUN = "rerun"
    HOLD = "hold"


class OnFailure(StrEnum):
    FAIL = "fail"
    HOLD = "hold"


_NEVER_RETRIED = (
    *("Rejected", "Denied", EXPRESSION, "unusable", "cancelled", "stuck"),
    *("refused", "rejected", "breached", "exhausted", "stalled", "no_consensus"),
)
_ErrorTypes: TypeAlias = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=255)], ...], OneOrMany()
]


class Retry(Struct, frozen=True):
    attempts: Annotated[int, Meta(ge=1, description="In all, counting the first.")] = 1
    backoff: Duration = Duration(1_000)
    max_backoff: Duration = Duration(300_000)
    jitter: Annotated[float, Meta(ge=0, le=1, description="The share of a backoff that chance may cut.")] = 0
    only: Annotated[_ErrorTypes, Meta(description="Types of failure to retry. Empty for any.")] = ()
    but: Annotated[_ErrorTypes, Meta(description="Types of failure not to retry.")] = msgspec.field(
        default=(), name="except"
    )

    def __post_init__(self) -> None:
        for name in (*self.only, *self.but):
            if not name.isidentifier():
                raise ValueError(
                    f"{quoted(name)} is not a type of failure: write the name of an exception's class "
                    "without its module, such as ConnectionError, and put several in [ ]"
                )
            if name in ("lost", "crashed"):
                raise ValueError(f"`on_crash`, and not `retry`, decides whether a {name} step runs again")
            if name == "unstarted":
                raise ValueError("an unstarted step is always placed again: take 'unstarted' out of `retry`")
            if name in self.only and name in _NEVER_RETRIED:
                raise ValueError(f"a failure of type {quoted(name)} is never retried: take it out of `only`")
            if name in self.only and name in self.but:
                raise ValueError(f"{quoted(name)} is in both `only` and `except`: take it out of one")

    def covers(self, types: Collection[str]) -> bool:
        """`types` are a failure's own and those that it derives from."""
        named = set(types)
        return named.isdisjoint(self.but) and not (self.only and named.isdisjoint(self.only))


class Placement(Struct, frozen=True):
    topology: dict[str, Annotated[tuple[str, ...], OneOrMany(), Meta(min_length=1)]] = {}
    """Label to the values that are accepted. A document may write one value without the list."""
    clearance: str | None = None
    gpu: bool = False
    model: str | None = None
    data: Annotated[tuple[str, ...], OneOrMany()] = ()


class Concurrency(Struct, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY, description="Runs under way at once.")]
    key: Annotated[Expression | None, Meta(description="Over `input`. Each value has its own limit.")] = None

    def key_of(self, given: Json) -> Json:
        """Raises `ExpressionError`."""
        return None if self.key is None else self.key.evaluate({"input": given})


class Budget(Struct, frozen=True):
    """What models may use. It is checked before each request."""

    tokens: Annotated[int | None, Meta(ge=1, le=2**53, description="Input and output together.")] = None
    cost: Annotated[float | None, Meta(gt=0, le=1e15, description="By the prices in the models' config.")] = (
        None
    )


class Remind(Struct, frozen=True):
    after: Duration
    do: Node
    every: Annotated[Duration | None, Meta(gt=0)] = None


class NodeKeys(Struct, frozen=True, kw_only=True):
    """The keys that a document may write on a node of any type. The loader reads the annotations."""

    description: str = ""
    input: Annotated[Template | None, Meta(description="The node's arguments.")] = None
    retry: Retry = Retry()
    timeout: Annotated[Time | None, Meta(gt=0, description="For each attempt.")] = None
    heartbeat: Annotated[
        Duration | None, Meta(gt=0, description="For a skill: the longest silence between its heartbeats.")
    ] = None
    delay: Annotated[Time | None, Meta(description="A durable pause before the node starts.")] = None
    end: Annotated[End | None, Meta(description="End the run this way when the node finishes.")] = None
    remind: Remind | None = None
    placement: Annotated[Placement, Meta(description="Adds to the document's placement.")] = Placement()
    declassify: Annotated[str | None, Meta(description="The clearance that the output needs.")] = None
    set: Annotated[dict[str, Template], AfterNode(), Meta(description="Run variables to write.")] = {}
    on_crash: Annotated[
        OnCrash,
        Meta(description="If it may have taken effect. On a declared database `execute` defaults to `hold`."),
    ] = OnCrash.RERUN
    on_failure: OnFailure = OnFailure.FAIL
    compensate: Annotated[Node | None, AfterNode(), Meta(description="Undoes this node.")] = None


class Node(NodeKeys, frozen=True, eq=False, kw_only=True):
    """A checked node: its keys, and what the loader worked out. Nodes compare and hash by identity."""

    id: str
    """For an inline node, the key that holds it."""
    type: str
    settings: Settings
    address: Address
    holds_unless_built_in: bool = False
    """See `Repeats.BUILT_IN`."""
    reads: tuple[str, ...] = ()
    """Sorted ids that it may read from `nodes` or `errors`: in its settings, its bodies and inline nodes
    (those that resolve outside them), its `set`, and the `when` of its outgoing edges. A computed key, or
    `nodes` as a whole, counts as every node upstream. An id of its own graph hides an outer one."""
    handles: tuple[str, ...] = ()
    """Likewise for `handles`."""


class Edge(Struct, frozen=True, eq=False):
    source: str
    target: str
    case: str | None = None
    """As text: see `case_text`."""
    when: Expression | None = None


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Graph:
    address: Address
    nodes: dict[str, Node]
    """In document order."""
    outgoing: dict[str, tuple[Edge, ...]]
    incoming: dict[str, tuple[Edge, ...]]
    """Both have a key for every node."""
    output: Template | None = None
    reads: tuple[str, ...] = ()
    """As `Node.reads`, for `output`."""
    racers: frozenset[str] = frozenset()
    """Nodes with outgoing edges, all of which lead to a merge with a count or to another racer."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Workflow:
    name: str
    graph: Graph
    source: bytes
    """JSON of the document and of the digests of what it includes: what a run pins."""
    digest: bytes
    """SHA-256 of `source`."""
    format: Format = FORMAT
    """The rules by which its expressions and schemas were built."""
    warnings: tuple[Fault, ...] = ()
    """Shapes that are allowed, but seldom do what their author meant."""
    description: str = ""
    inputs: Schema | None = None
    mcp: bool = False
    placement: Placement = field(default_factory=Placement)
    timeout: Time | None = None
    budget: Budget = field(default_factory=Budget)
    concurrency: Concurrency | None = None
    attributes: dict[str, Template] = field(default_factory=dict)
    final: Node | None = None
    """`metadata.finally`, as a node that holds its body. It is in no graph."""
    subgraphs: dict[str, Workflow] = field(default_factory=dict)
    contracts: dict[str, Settings] = field(default_factory=dict)
    """Both by `Include.name`."""
    by_address: dict[Address, Node] = field(default_factory=dict)
    """Every node, in bodies and inline too."""
    graphs: dict[Address, Graph] = field(default_factory=dict)
    """The top graph, and every body at any depth."""

    def whole(self) -> Graph:
        """The top graph with `final` as its last node, for those who show a workflow or look for a step."""
        graph = self.graph
        if self.final is None:
            return graph
        nodes, none = graph.nodes | {FINALLY: self.final}, {FINALLY: ()}
        return replace(graph, nodes=nodes, outgoing=graph.outgoing | none, incoming=graph.incoming | none)

    def cases(self, node: Node) -> list[str]:
        """Those that the node's outgoing edges name."""
        graph = self.graphs.get(node.address[:-2])
        edges = graph.outgoing.get(node.id, ()) if graph else ()
        return [edge.case for edge in edges if edge.case is not None]

    def family(self) -> dict[bytes, Workflow]:
        """This workflow and all that it includes at any depth, by digest."""
        found = {self.digest: self}
        pending = [self]
        while pending:
            for child in pending.pop().subgraphs.values():
                if child.digest not in found:
                    found[child.digest] = child
                    pending.append(child)
        return found

    def included(self, node: Node) -> list[Workflow]:
        """What the node runs as a local child."""
        names = (include.name for include in node.settings.includes() if not include.contract)
        return [self.subgraphs[name] for name in names if name in self.subgraphs]

    def holder(self, node: Node) -> Node | None:
        """The node that has this one in its body, or inline. None for a node of the top graph."""
        outer = (node.address[:length] for length in range(len(node.address) - 1, 0, -1))
        return next((self.by_address[address] for address in outer if address in self.by_address), None)


def formulas(setting: object) -> Iterator[Expression | Template]:
    """Those in a setting at any depth, but not in a body."""
    if isinstance(setting, Expression | Template):
        yield setting
    elif isinstance(setting, Node):
        yield from formulas((setting.input, setting.settings))
    elif isinstance(setting, Struct | tuple):
        for part in astuple(setting) if isinstance(setting, Struct) else setting:
            yield from formulas(part)


def case_text(value: str | bool | int | float | None) -> str:
    """A `case` and an outcome are compared as text, so `1`, `1.0` and `"1"` are one case."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
