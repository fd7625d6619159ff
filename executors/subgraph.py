"""`subgraph`: run another workflow as a child run."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import Duration, Include, Outcomes, Sees
from cellmesh.dsl.values import Json
from cellmesh.executors.details import ChildDetail, ChildStatus
from cellmesh.executors.machine import (
    REFUSED,
    Child,
    Executor,
    Fault,
    MachineState,
    Names,
    Next,
    Result,
    Sleep,
    Turn,
    failure,
    passed_up,
)

MAX_TAG = 255
MAX_REMOTE_VARIABLES = 100
DEFAULT_REMOTE = "default"
"""As a node's `remote`, whichever remote is the default when the child starts."""

RemoteName = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]


class Relaunch(Struct, frozen=True):
    attempts: Annotated[int, Meta(ge=1, le=1000, description="Launches in all.")] = 1
    backoff: Duration = Duration(1_000)


class SubgraphState(MachineState, frozen=True):
    child: Child
    launches: int = 1
    sleeping: bool = False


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
    remote: RemoteName | None = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.remote is None:
            return
        if self.workflow.lower().endswith((".yaml", ".yml", ".json")) or not _is_name(self.workflow):
            yield "workflow", "with `remote` it is the name of a workflow that the other mesh has published"
        if len(self.live_variables) > MAX_REMOTE_VARIABLES or not all(map(_is_name, self.live_variables)):
            yield "live_variables", f"with `remote` it takes up to {MAX_REMOTE_VARIABLES} names of variables"

    def writes(self) -> tuple[str, ...]:
        return () if self.remote is None else self.live_variables

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(REFUSED,))

    def includes(self) -> tuple[Include, ...]:
        return (Include("workflow", self.workflow),) if self.remote is None else ()

    def remote_child(self) -> ChildDetail | None:
        if self.remote is None:
            return None
        return ChildDetail(self.child_status, remote=self.remote, workflow=self.workflow)

    def arguments(self, given: Json, names: Names) -> Json:
        return {} if given is None else given

    def start(self, turn: Turn) -> Result | Next:
        workflow = turn.workflow.subgraphs[self.workflow] if self.remote is None else None
        given = turn.arguments
        if workflow is not None and workflow.inputs is not None:
            try:
                given = workflow.inputs.with_defaults(given)
            except ValueError as error:
                return failure(f"the input of {workflow.name} cannot be used: {error}")
            if faults := workflow.inputs.faults(given):
                return failure(f"the input does not fit {workflow.name}: {'; '.join(faults)}")
        child = Child(self.workflow, given, self._detail(turn))
        return Next(SubgraphState(child), child)

    def resume(self, turn: Turn, state: SubgraphState, answer: Result) -> Result | Next:
        if state.sleeping:
            return Next(SubgraphState(state.child, state.launches + 1), state.child)
        if answer.fault is Fault.TRANSIENT and state.launches < self.relaunch.attempts:
            return Next(SubgraphState(state.child, state.launches, True), Sleep(self.relaunch.backoff))
        if answer.fault:
            return passed_up(answer)
        if self.output is None:
            return Result(answer.output)
        return Result(self.output.render({**turn.names, "output": answer.output}))

    def _detail(self, turn: Turn) -> ChildDetail:
        return ChildDetail(
            self.child_status,
            label=_tag("label", self.label, turn.names) or None,
            correlation=_tag("correlation", self.correlation, turn.names) or None,
            initiator=None if self.initiator else turn.initiator or None,
            rerun_by=[] if self.initiator else list(turn.rerun_by),
            live_variables=list(self.live_variables),
            remote=self.remote,
            workflow=self.remote and self.workflow,
        )


def _is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_TAG and text.isprintable()


def _tag(key: str, template: Template | None, names: Names) -> str | None:
    text = None if template is None else template.render(names)
    if text is not None and not (isinstance(text, str) and len(text) <= MAX_TAG):
        raise ExpressionError(f"`{key}` must be text of up to {MAX_TAG} characters")
    return text
