"""What an executor is: settings, plus either one effect or a pure state machine.

A machine gives its next state together with a command. The core carries the command out, and resumes the
machine with the answer. States and commands are plain data, so that a run can be stored and loaded.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Protocol, TypeAlias, cast

from msgspec import Struct

from cellmesh.dsl.expr import Expression
from cellmesh.dsl.model import ERROR, EXPRESSION, OK, Budget, Duration, Graph, Node, Settings, Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.details import ChildDetail, VoteDetail, WaitDetail
from cellmesh.journal.records import Record

Names: TypeAlias = Mapping[str, Any]
"""What expressions can read."""


class Captured:
    """Names as they were at some moment. Many of these hold the same values, which a snapshot stores once."""

    __slots__ = ("names",)

    def __init__(self, names: Names) -> None:
        self.names = names


REFUSED = "refused"
REFUSALS = frozenset({REFUSED, "rejected", "breached"})
"""Outcomes in which someone said no. They are never retried, tolerated or absorbed."""
CANCELLED = "cancelled"
EXHAUSTED = "exhausted"
OVER_BUDGET = "OverBudget"
"""The type of the failure of a model's turn for which a budget has too little left."""


class Fault(StrEnum):
    """Why an attempt failed, which decides whether there is another."""

    TRANSIENT = "transient"
    REJECTED = "rejected"
    UNCERTAIN = "uncertain"
    """The effect may have happened."""
    UNUSABLE = "unusable"
    """The effect happened, but its result cannot be kept. It is compensated, and never repeated."""
    LOST = "lost"
    """Its cell died. Uncertain too, but no fault of the step, so it uses up no retry."""
    UNSTARTED = "unstarted"
    """Its cell could not prepare it, or lacks its code or files. It uses up no retry, and had no effect."""
    CRASHED = "crashed"
    """Its worker process died. As `LOST`, but the step may be the cause."""
    STUCK = "stuck"
    """It was asked to stop, cannot be killed and is still running, so nothing may follow it."""
    STOPPED = "stopped"
    """It was asked to stop before it had any effect."""


FINAL = frozenset({Fault.REJECTED, Fault.UNUSABLE})
"""Faults that another attempt would not mend."""


class Result(Struct, frozen=True, gc=False, array_like=True):
    """How a step, a body or a run ended."""

    output: Json = None
    outcome: str = OK
    fault: Fault | None = None
    """Set exactly when the outcome is bad."""
    error: str = ""
    node: str = ""
    """Where a bad outcome began. The core fills it in."""
    retry_after: int = 0
    """Milliseconds that the other side asked us to wait."""
    tokens: int = 0
    tolerated: Json = None
    """Failures inside a good outcome, which become `errors.ID`."""
    skipped: bool = False
    """By an operator: the run goes on past the node, which has no output."""
    types: tuple[str, ...] = ()
    """Of a failure: the name of its exception's class and of each base class, or the engine's word for it."""


def failure(error: str, outcome: str = ERROR, output: Json = None) -> Result:
    """A bad outcome that trying again would not change."""
    return Result(output, outcome, Fault.REJECTED, error)


def bad_expression(error: object) -> Result:
    return Result(None, ERROR, Fault.REJECTED, str(error), types=(EXPRESSION,))


def passed_up(inner: Result, output: Json = None) -> Result:
    """The bad outcome of a body or a child, as that of the node around it."""
    if inner.outcome in REFUSALS:
        return Result(output, REFUSED, Fault.REJECTED, inner.error, inner.node, types=inner.types)
    fault = Fault.REJECTED if inner.fault in FINAL else Fault.TRANSIENT
    return Result(None, ERROR, fault, inner.error, inner.node, types=inner.types)


def described(result: Result) -> Json:
    """A bad outcome as expressions read it in `errors`."""
    typed = {"type": result.types[0]} if result.types else {}
    return {"outcome": result.outcome, "message": result.error, "node": result.node, **typed}


class EffectKind(StrEnum):
    SKILL = "skill"
    TOOL = "tool"
    MODEL = "model"
    SERVICE = "service"


class Effect(Struct, frozen=True, gc=False):
    """Work that a cell does outside the core."""

    kind: EffectKind
    name: str
    op: str = ""

    @property
    def offer(self) -> str:
        """What a cell must offer to be a candidate."""
        return f"{self.kind}:{self.name}"


class Perform(Struct, frozen=True):
    """Run an effect as a step of its own, under the node's `retry` and `placement`. Answer: `Result`."""

    index: int
    """Counts up within the node; it is part of the step's path and so of its effect key."""
    effect: Effect
    arguments: Json


class Inline(Struct, frozen=True):
    """A node in the machine's settings, to be run with these added names."""

    index: int
    node: Node
    names: Names
    wanted: bool = True
    """If not, the journal says that it was skipped."""


class Together(Struct, frozen=True):
    """Run steps side by side, each to its end whatever the others do. Answer: `list[Result]`."""

    steps: tuple[Perform | Inline, ...]


class Iteration(Struct, frozen=True):
    """One pass of a loop, one item of a list, or one of several inline nodes."""

    body: Graph | Node
    names: Names
    """Added to the names of the node."""


class Iterate(Struct, frozen=True):
    """Run what `Executor.iteration` gives for `count` indexes from `first`. Answer: `list[Result]`.

    After a refusal, or more failures than are tolerated, the rest is stopped and the answer is that one
    `Result`, not a list.
    """

    first: int
    count: int = 1
    at_once: int = 1
    tolerate: int = 0
    endless: bool = False
    """A pass of a loop that has no limit on its passes, because each of them waits."""
    numbered: bool = True
    """Whether the index is part of the paths inside."""


class Sleep(Struct, frozen=True):
    """A durable pause. Answer: an empty `Result`."""

    duration: Duration
    after: int | None = None
    """Between two iterations, the index of the earlier. A rerun that reuses the later one does not pause."""


class Wait(Struct, frozen=True):
    """Show the arguments, and wait for votes or messages. Answer: the first `Result` of `Executor.take`."""

    detail: WaitDetail


class Child(Struct, frozen=True):
    """Start a run and wait for its end. Answer: `Result`."""

    workflow: str
    """A key of `Workflow.subgraphs`, or a name that the remote has published."""
    input: Json
    detail: ChildDetail


Command: TypeAlias = Perform | Together | Iterate | Sleep | Wait | Child
Answer: TypeAlias = Result | list[Result]


class MachineState(Struct, frozen=True, tag=True, omit_defaults=True):
    """What a machine keeps between two commands. Every field must be JSON, or a struct of it."""


class Next(Struct, frozen=True):
    state: MachineState | None
    command: Command


class Declined(Exception):
    """A record that this step does not accept. Raised before any state changes."""


class Subscription(Struct, frozen=True):
    """The messages of an agent's inbox that a step would take."""

    agent: str
    match: Expression | None
    names: Names

    def wants(self, message: Json) -> bool:
        return self.match is None or self.match.test({**self.names, "message": message})


class Arrivals(Struct, frozen=True):
    """What reached a node that merges."""

    outputs: dict[str, Json]
    """By source, in the order of the document's edges."""
    absorbed: Result | None
    """The first failure in a branch that did not arrive."""


class Turn(Protocol):
    """One attempt of a node, as its machine sees it."""

    @property
    def names(self) -> Names: ...

    @property
    def arguments(self) -> Json: ...

    @property
    def arrivals(self) -> Arrivals | None: ...

    @property
    def workflow(self) -> Workflow: ...

    @property
    def initiator(self) -> str | None: ...

    @property
    def rerun_by(self) -> tuple[str, ...]: ...

    @property
    def now(self) -> int: ...

    @property
    def cost(self) -> float:
        """What has been spent of the node's own budget."""

    def shortfall(self, model: str, request: Json) -> Result | None:
        """The failure of a turn with this input, if that budget or one around the node cannot pay for it."""

    def digest(self, value: Json) -> bytes:
        """A hash that is fit for an entry's body: it tells nothing to a reader without the payloads."""


class Executor(Settings, frozen=True, kw_only=True):
    """A node type. An `ExpressionError` from any method is the outcome `error`."""

    overridable: ClassVar[bool] = True
    """Whether an operator may `supply` its output or `skip` it."""
    takes_items: ClassVar[bool] = False
    """Whether its arguments are a list, whose positions name the steps inside it."""

    def checks(self) -> Settings | None:
        return None if self.overridable else self

    def arguments(self, given: Json, names: Names) -> Json:
        """The payload of the attempt's `intent`. `given` is the node's evaluated `input`, or None."""
        return given

    def effect(self) -> Effect | None:
        """The one effect that is the whole of this node. It gets the arguments and gives the output."""
        return None

    def needs(self) -> tuple[Effect, ...]:
        """Every effect that the node itself may ask for."""
        effect = self.effect()
        return () if effect is None else (effect,)

    def spending_limit(self) -> Budget | None:
        """For the models that it asks, itself or by the nodes inside it."""
        return None

    def remote_child(self) -> ChildDetail | None:
        """The remote and the workflow, if it starts a run on another mesh."""
        return None

    def supplied(self, output: Json) -> Json:
        """The node's output, from what an operator supplies. Raises `Declined` if it breaks a schema."""
        return output

    def outcome_of(self, output: Json) -> str:
        """The good outcome that goes with an output, also one that an operator supplies."""
        return OK

    def check_default(self, output: Json, cases: Sequence[str]) -> None:
        """For an outcome that no edge names. Raises `ExpressionError` if one of them may be meant."""

    def start(self, turn: Turn) -> Result | Next:
        """Begin an attempt of a node that is not one effect."""
        raise NotImplementedError

    def resume(self, turn: Turn, state: Any, answer: Any) -> Result | Next:
        """Go on with the `Answer` to the last command. By default a `Result` is the node's own."""
        return cast(Result, answer)

    def output_so_far(self, state: Any) -> Json:
        """The output of an attempt that timed out or was cancelled."""
        return None

    def iteration(self, turn: Turn, state: Any, index: int) -> Iteration:
        """For a node that asks to `Iterate`."""
        raise NotImplementedError

    def take(self, turn: Turn, state: Any, record: Record) -> Result | MachineState:
        """For a node that asks to `Wait`: a record for it. A state waits on. Raises `Declined`."""
        raise NotImplementedError

    def subscription(self, turn: Turn, state: Any) -> Subscription | None:
        """For a node that waits on an inbox."""
        return None

    def admit(self, turn: Turn, state: Any, voter: VoteDetail) -> None:
        """Raises `Declined` for a person whose vote would not count."""
        raise Declined("this step takes no vote")

    def votes(self, state: Any) -> list[Json]:
        """Those that an open approval has taken, in order, each with `voter`, `vote` and `comment`."""
        return []
