"""`subgraph`: run another workflow as a child run."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import Duration, Include, Outcomes, Sees
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import (
    REFUSED,
    Child,
    Executor,
    Fault,
    Machine,
    Names,
    Result,
    Sleep,
    Turn,
    failure,
    passed_up,
)

MAX_TAG = 255


class Relaunch(Struct, frozen=True):
    attempts: Annotated[int, Meta(ge=1, le=1000, description="Launches in all.")] = 1
    backoff: Duration = Duration(1_000)


class ChildStatus(StrEnum):
    IGNORE = "ignore"
    SHOW = "show"
    PASS = "pass"


class Subgraph(Executor, frozen=True, kw_only=True):
    """Start a workflow as a run of its own, and wait for its output."""

    takes_input: ClassVar[bool] = True
    waits: ClassVar[bool] = True

    workflow: Annotated[str, Meta(min_length=1, description="A published name, or a file beside this one.")]
    output: Annotated[Template | None, Sees(("output",))] = None
    label: Template | None = None
    correlation: Template | None = None
    relaunch: Relaunch = Relaunch()
    initiator: Literal["none"] | None = None
    child_status: ChildStatus = ChildStatus.IGNORE
    live_variables: tuple[str, ...] = ()

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(REFUSED,))

    def includes(self) -> tuple[Include, ...]:
        return (Include("workflow", self.workflow),)

    def arguments(self, given: Json, names: Names) -> Json:
        return {} if given is None else given

    def run(self, turn: Turn) -> Machine:
        workflow, given = turn.workflow.subgraphs[self.workflow], turn.arguments
        if workflow.inputs is not None:
            try:
                given = workflow.inputs.with_defaults(given)
            except ValueError as error:
                return failure(f"the input of {workflow.name} cannot be used: {error}")
            if faults := workflow.inputs.faults(given):
                return failure(f"the input does not fit {workflow.name}: {'; '.join(faults)}")
        child = Child(workflow, given, self._detail(turn))
        result: Result = yield child
        for _ in range(1, self.relaunch.attempts):
            if result.fault is not Fault.TRANSIENT:
                break
            yield Sleep(self.relaunch.backoff)
            result = yield child
        if result.fault:
            return passed_up(result)
        if self.output is None:
            return Result(result.output)
        return Result(self.output.render({**turn.names, "output": result.output}))

    def _detail(self, turn: Turn) -> dict[str, Any]:
        detail = {
            "label": _tag("label", self.label, turn.names),
            "correlation": _tag("correlation", self.correlation, turn.names),
            "initiator": None if self.initiator else turn.initiator,
            "child_status": self.child_status.value,
            "live_variables": list(self.live_variables),
        }
        return {key: value for key, value in detail.items() if value}


def _tag(key: str, template: Template | None, names: Names) -> str | None:
    text = None if template is None else template.render(names)
    if text is not None and not (isinstance(text, str) and len(text) <= MAX_TAG):
        raise ExpressionError(f"`{key}` must be text of up to {MAX_TAG} characters")
    return text
