"""What an executor is: settings, plus either one effect or a pure machine that yields commands.

A machine is a generator. It is never stored: replaying the journal builds it again, so it may use
nothing but what its `Turn` and the answers to its commands give it.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from enum import StrEnum
from typing import Any, ClassVar, Protocol, TypeAlias

from msgspec import Struct

from cellmesh.dsl.expr import Expression
from cellmesh.dsl.model import ERROR, OK, Duration, Graph, Node, Settings, Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.records import Record

Names: TypeAlias = Mapping[str, Any]
"""What expressions can read."""

REFUSED = "refused"
REFUSALS = frozenset({REFUSED, "rejected", "breached"})
"""Outcomes in which someone said no. They are never retried, tolerated or absorbed."""
CANCELLED = "cancelled"


class Fault(StrEnum):
    """Why an attempt failed, which decides whether there is another."""

    TRANSIENT = "transient"
    REJECTED = "rejected"
    UNCERTAIN = "uncertain"
    """The effect may have happened."""
    LOST = "lost"
    """Its cell died. Uncertain too, but no fault of the step, so it uses up no retry."""
    STOPPED = "stopped"
    """It was asked to stop before it had any effect."""


class Result(Struct, frozen=True, gc=False):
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


def failure(error: str, outcome: str = ERROR, output: Json = None) -> Result:
    """A bad outcome that trying again would not change."""
    return Result(output, outcome, Fault.REJECTED, error)


def passed_up(inner: Result, output: Json = None) -> Result:
    """The bad outcome of a body or a child, as that of the node around it."""
    if inner.outcome in REFUSALS:
        return Result(output, REFUSED, Fault.REJECTED, inner.error, inner.node)
    fault = Fault.REJECTED if inner.fault is Fault.REJECTED else Fault.TRANSIENT
    return Result(None, ERROR, fault, inner.error, inner.node)


def described(result: Result) -> Json:
    """A bad outcome as expressions read it in `errors`."""
    return {"outcome": result.outcome, "message": result.error, "node": result.node}


class EffectKind(StrEnum):
    SKILL = "skill"
    TOOL = "tool"
    MODEL = "model"
    SERVICE = "service"


class Effect(Struct, frozen=True):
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


class Pass(Struct, frozen=True):
    index: int
    body: Graph | Node
    names: Names
    """Added to the names of the node."""


class Passes(Struct, frozen=True):
    """Run bodies or inline nodes. Answer: `list[Result]` in the order given.

    After a refusal, or more failures than are tolerated, the rest is stopped and the answer is that one
    `Result`, not a list.
    """

    passes: Iterable[Pass]
    at_once: int = 1
    tolerate: int = 0


class Sleep(Struct, frozen=True):
    """A durable pause. Answer: None."""

    duration: Duration
    after: int | None = None
    """Between two passes, the index of the earlier. A rerun that reuses the later one does not pause."""


class Declined(Exception):
    """A record that this step does not accept. Raised before any state changes."""


class Stopped(Exception):
    """Thrown into a machine that timed out or was cancelled. It may return a `Result` for its output."""


class Subscription(Struct, frozen=True):
    """The messages of an agent's inbox that a step would take."""

    agent: str
    match: Expression | None
    names: Names

    def wants(self, message: Json) -> bool:
        return self.match is None or self.match.test({**self.names, "message": message})


class Wait(Struct, frozen=True):
    """Wait for votes or messages. Answer: the first `Result` that `take` returns."""

    detail: dict[str, Any]
    """What is awaited, for the `waiting` entry."""
    take: Callable[[Record], Result | None]
    """Given each record that is sent to the step. None waits on; it may raise `Declined`."""
    shown: Json = None
    """The payload of the `waiting` entry."""
    subscription: Subscription | None = None
    admit: Callable[[Any], None] | None = None
    """Of an approval: raises `Declined` for a voter whose vote would not count. It changes nothing."""


class Child(Struct, frozen=True):
    """Start a run and wait for its end. Answer: `Result`."""

    workflow: Workflow | None
    """None for a child on another mesh."""
    input: Json
    detail: dict[str, Any]
    """For the `child` entry."""


Command: TypeAlias = Perform | Passes | Sleep | Wait | Child
Machine: TypeAlias = Generator[Command, Any, Result]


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

    def digest(self, value: Json) -> bytes:
        """A hash that is fit for an entry's body: it tells nothing to a reader without the payloads."""


class Executor(Settings, frozen=True, kw_only=True):
    """A node type. An `ExpressionError` from any method is the outcome `error`."""

    overridable: ClassVar[bool] = True
    """Whether an operator may `supply` its output or `skip` it."""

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

    def outcome_of(self, output: Json) -> str:
        """The good outcome that goes with an output, also one that an operator supplies."""
        return OK

    def run(self, turn: Turn) -> Result | Machine:
        """For a node that is not one effect."""
        raise NotImplementedError
