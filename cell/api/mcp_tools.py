"""The published workflows that opt in, as the tools of an MCP server. A call is a run of its caller's."""

from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import msgspec

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import ClientError, Invalid, MissingScope, Unauthenticated
from cellmesh.cell.client.operations import PERSON_HEADER, A, Request, parse
from cellmesh.cell.client.views import Caller, Run, Scope
from cellmesh.cell.service.calls import require
from cellmesh.cell.service.definitions import Definitions
from cellmesh.coordinator.core.origin import Status
from cellmesh.dsl.values import Json
from cellmesh.executors.tool import EFFECT_KEY
from cellmesh.journal.encryption import Locked
from cellmesh.journal.store.contract import StoreError

WAIT = "cellmesh_wait"
CANCEL = "cellmesh_cancel"
MAX_STEPS = 10
"""That an answer lists of a run that is under way."""

_OF_RUN = {
    "type": "object",
    "properties": {"run": {"type": "string", "description": "The `run` that a tool's answer gave."}},
    "required": ["run"],
    "additionalProperties": False,
}
_ANSWER = {
    "type": "object",
    "properties": {
        "run": {"type": "string"},
        "status": {"type": "string", "enum": [status.value for status in Status]},
        "output": {"description": "Once it has completed."},
    },
    "required": ["run", "status"],
}
_OWN_TOOLS = [
    {
        "name": WAIT,
        "description": "Wait some more for a run that another tool has started, and get its output.",
        "inputSchema": _OF_RUN,
        "outputSchema": _ANSWER,
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": CANCEL,
        "description": "Cancel a run that another tool has started.",
        "inputSchema": _OF_RUN,
        "outputSchema": _ANSWER,
        "annotations": {"idempotentHint": True},
    },
]


class UnknownTool(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"there is no tool {name[: q.MAX_TAG]!r}: publish a workflow with `metadata.mcp: true`"
        )


class Perform(Protocol):
    def __call__(self, request: Request[A], /) -> Awaitable[A]:
        """As the caller, and within the API's limits."""


@dataclass(frozen=True)
class WorkflowTools:
    caller: Caller
    perform: Perform
    definitions: Definitions
    seconds: float
    """That a call waits for its run."""

    async def listed(self) -> list[Json]:
        """Also those that no live cell can run just now, since a client keeps the list."""
        tools = [
            {
                "name": each.name,
                "description": each.description,
                "inputSchema": {**(each.inputs or {}), "type": "object"},
                "outputSchema": _ANSWER,
            }
            for each in await self.perform(q.ListDefinitions(all=True))
            if each.mcp
        ]
        return tools and tools + _OWN_TOOLS

    async def call(self, name: str, arguments: dict[str, Json], meta: Mapping[str, Json]) -> dict[str, Json]:
        """What a model could mend is in the result. What only its client can mend is raised."""
        require(self.caller, Scope.READ, "a tool's call")
        try:
            if name in (WAIT, CANCEL):
                run = await self._named(arguments)
                run = await self.perform(q.Cancel(run.id)) if name == CANCEL else run
            else:
                run = await self._started(name, arguments, meta)
        except (MissingScope, Unauthenticated):
            raise
        except ClientError as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
        if not run.status.final:
            # Told of an error now, the model would start the run again.
            with suppress(ClientError, StoreError):
                run = await self.perform(q.Wait(run.id, timeout=self.seconds))
        return _result(run, Status.CANCELLED if name == CANCEL else Status.COMPLETED)

    async def _started(self, name: str, arguments: dict[str, Json], meta: Mapping[str, Json]) -> Run:
        if not await self._is_tool(name):
            raise UnknownTool(name)
        given = {"workflow": name, "input": arguments, "key": meta.get(EFFECT_KEY)}
        if isinstance(trace := meta.get("traceparent"), str) and q.TRACEPARENT.fullmatch(trace):
            given["traceparent"] = trace
        try:
            return await self.perform(parse(q.Start, given))
        except Invalid as error:
            if error.field != "anonymous":
                raise
            raise Invalid(
                f"{name} has a `two_person` approval, on which whoever starts it cannot vote: the client "
                f"must name that person in the header {PERSON_HEADER}. No argument can do so"
            ) from None

    async def _named(self, arguments: dict[str, Json]) -> Run:
        """The caller's other runs are not for a model to read or cancel."""
        if not isinstance(id := arguments.get("run"), str):
            raise Invalid("give `run`, as an earlier answer had it", "run")
        run = await self.perform(q.GetRun(id))
        if run.parent is not None or run.caller != self.caller.name or not await self._is_tool(run.workflow):
            raise q.no_such_run(id)
        return run

    async def _is_tool(self, name: str) -> bool:
        with suppress(Locked):
            return (workflow := await self.definitions.workflow(name)) is not None and workflow.mcp
        return False


def _result(run: Run, wanted: Status) -> dict[str, Json]:
    """No step's handle is in it: with one, the model could answer in a person's place."""
    answer: dict[str, Json] = {"run": run.id, "status": run.status.value}
    if not run.status.final:
        answer["steps"] = [{"node": step.node, "why": step.why} for step in run.steps[:MAX_STEPS]]
        answer["next"] = f"It is still under way. Do not start it again: call {WAIT} with this `run`."
    elif run.withheld:
        answer["withheld"] = run.withheld
    elif run.status is Status.COMPLETED:
        answer["output"] = run.output
    else:
        answer["error"] = run.error
    failed = run.status.final and (run.status is not wanted or run.withheld is not None)
    text = {"type": "text", "text": msgspec.json.encode(answer).decode()}
    return {"content": [text], "structuredContent": answer, "isError": failed}
