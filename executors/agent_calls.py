"""The nodes inside an agent that stand before its calls or make them. Each is a step like any of its type."""

from fnmatch import fnmatchcase
from typing import Annotated, TypeAlias

from msgspec import Meta
from msgspec.structs import replace

from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.model import ERROR, TIMEOUT, Node, OneOrMany, Settings
from cellmesh.dsl.values import Json
from cellmesh.executors.conversation import Source, as_text
from cellmesh.executors.gate import Gate
from cellmesh.executors.human_approval import REJECTED, HumanApproval
from cellmesh.executors.machine import OVER_BUDGET, REFUSED, Fault, Names, Next, Result, Turn
from cellmesh.executors.ports import Rejected
from cellmesh.executors.subgraph import Subgraph

CALL = "call"
"""The name under which their expressions read the call's `name` and `arguments`."""

Patterns: TypeAlias = Annotated[
    tuple[str, ...],
    OneOrMany(),
    Meta(min_length=1, description="Shell-style patterns for names in `tools`, `skills` and `workflows`."),
]


def matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class CallGate(Gate, frozen=True, kw_only=True):
    """Judge each call before it is made."""

    calls: Patterns = ("*",)


class CallApproval(HumanApproval, frozen=True, kw_only=True):
    """Ask people before a call is made."""

    calls: Patterns
    when: Annotated[Expression | None, Meta(description="Only false lets a call through unasked.")] = None

    def wanted(self, names: Names) -> bool:
        """The model writes the arguments, so one that makes `when` fail must not be a way around people."""
        try:
            return self.when is None or self.when.evaluate(names) is not False
        except ExpressionError:
            return True

    def arguments(self, given: Json, names: Names) -> Json:
        asked, call = super().arguments(given, names), names[CALL]
        details = {} if self.show is None else {"details": asked["show"]}
        show = {"call": call["name"], "arguments": call["arguments"], **details}
        return {**asked, "title": asked["title"] or f"Call {call['name']}", "show": show}


class WorkflowCall(Subgraph, frozen=True, kw_only=True):
    def arguments(self, given: Json, names: Names) -> Json:
        return names[CALL]["arguments"]

    def start(self, turn: Turn) -> Result | Next:
        """Arguments that do not fit `inputs` are rejected, as a skill rejects those that it cannot take."""
        moved = super().start(turn)
        return replace(moved, types=(Rejected.__name__,)) if isinstance(moved, Result) else moved


class CallChecks(Settings, frozen=True, kw_only=True):
    """What makes an agent, or a consensus of agents, a control."""

    nodes: tuple[Node, ...]


def objection(result: Result) -> str:
    """What the model is told of a call that its gate or its approval did not let through."""
    if result.outcome == TIMEOUT:
        why = "nobody approved it in time"
    elif result.outcome == REJECTED:
        votes = result.output.get("votes") if isinstance(result.output, dict) else None
        comment = votes[-1].get("comment") if votes else None
        why = f"a person rejected it, and said: {comment}" if comment else "a person rejected it"
    else:
        why = result.error
    return f"Error: the call was not made, because {why}"


def told(source: Source, result: Result) -> str | None:
    """What the model is told of a call. None if it may have happened: the model would make it again."""
    if result.fault is None:
        return as_text(result.output)
    if source is Source.WORKFLOW:
        said_no = result.outcome == REFUSED or Rejected.__name__ in result.types
        return f"Error: {result.error}" if said_no and OVER_BUDGET not in result.types else None
    if result.outcome == REFUSED:
        return "Error: policy forbids this call."
    return f"Error: {result.error}" if result.fault == Fault.REJECTED and result.outcome == ERROR else None
