"""Checking each `subgraph` on a remote against the workflows that the remote would start."""

from collections.abc import Iterator
from pathlib import Path

from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.client.views import Definition
from cellmesh.cell.config import ConfigError
from cellmesh.cli import workflows
from cellmesh.cli.client import Target
from cellmesh.dsl.data import parse_file
from cellmesh.dsl.expr.expression import OPEN
from cellmesh.dsl.faults import Fault, Finding, Place, quoted, suggestion
from cellmesh.dsl.model import Node, Workflow
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json
from cellmesh.executors.subgraph import Subgraph
from cellmesh.journal.store.contract import StoreError


class RemoteChildren:
    """Each remote is asked once, however many documents name it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._listed: dict[str, dict[str, Definition] | str] = {}
        """Or why it could not be asked."""

    async def check(self, file: Path, workflow: Workflow) -> tuple[list[Fault], list[Fault]]:
        """The faults, and a warning for each node whose remote could not be asked."""
        faults: list[Finding] = []
        warnings: list[Finding] = []
        for member in workflow.family().values():
            for node in member.by_address.values():
                if not isinstance(child := node.settings, Subgraph) or child.remote is None:
                    continue
                if isinstance(listed := await self._workflows(child.remote), str):
                    into, found = (
                        warnings,
                        [Finding(("remote",), f"not checked against its remote: {listed}")],
                    )
                else:
                    into, found = faults, list(_findings(node, child, listed))
                into += (workflows.placed(workflow, member, node, each) for each in found)
        if not (faults or warnings):
            return [], []
        parsed = parse_file(file)
        return parsed.all_faults(faults), parsed.all_faults(warnings)

    async def _workflows(self, remote: str) -> dict[str, Definition] | str:
        if not self._target.exists:
            return f"there is no mesh in {self._target.home.path}"
        if remote not in self._listed:
            try:
                async with self._target.client(call_remotes=True) as mesh:
                    self._listed[remote] = {each.name: each for each in await mesh.remote_workflows(remote)}
            except (ClientError, ConfigError, StoreError) as error:
                self._listed[remote] = str(error)
        return self._listed[remote]


def _findings(node: Node, child: Subgraph, listed: dict[str, Definition]) -> Iterator[Finding]:
    name = f"{quoted(child.workflow)} on the remote {child.remote!r}"
    if (definition := listed.get(child.workflow)) is None:
        hint = suggestion(child.workflow, listed) or "it is not published there, or no live cell could run it"
        yield Finding(("workflow",), f"there is no workflow {name} to start", hint)
    elif definition.inputs is not None:
        given = {} if node.input is None or node.input.source is None else node.input.source
        try:
            schema = Schema(definition.inputs)
            problems = schema.faults(schema.with_defaults(given), unknown=list(_computed(given, ())))
        except ValueError as error:
            problems = [f"its schema cannot be used: {error}"]
        yield from (Finding(("input",), f"the input does not fit {name}: {problem}") for problem in problems)


def _computed(value: Json, place: Place) -> Iterator[Place]:
    if isinstance(value, str) and OPEN in value:
        yield place
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _computed(inner, (*place, key))
