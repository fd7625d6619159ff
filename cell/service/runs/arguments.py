"""Refusing, before it starts, a run that would call a skill with missing or unknown arguments."""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.service.calls import Call
from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.plans import KEPT_PLANS
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.model import Graph, Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.skill import Skill
from cellmesh.placement.access import permits

MAX_PROBLEMS = 10
FRESH_SECONDS = 1.0
"""For so long, a list of the live cells serves to accept runs. A refusal always rests on a new one."""

_RUN_INPUT = re.compile(r"\$\{\{\s*input\s*\}\}")
_listed: WeakKeyDictionary[Storage, tuple[float, list[Member]]] = WeakKeyDictionary()


class _Use(NamedTuple):
    skill: str
    names: tuple[str, ...] | None
    """Of the arguments. None if they are the run's own input."""
    workflow: str
    node: str
    place: str


async def check(call: Call, workflow: Workflow, given: Json, reused: Collection[str] = ()) -> None:
    """Raises `Invalid` if live cells offer a skill, and none of them would take a node's arguments.

    `reused` are the ids of nodes that may not be called again.
    """
    uses = [use for use in _uses(workflow) if use.node not in reused] if reused else _uses(workflow)
    own = [] if call.cell is None else [call.cell.member]
    if all(
        None in _objections(use, given, own, call.tenant) for use in (uses if reused else _unlike(workflow))
    ):
        return
    storage = call.storage
    read, cells = _listed.get(storage, (-FRESH_SECONDS, []))
    if time.monotonic() - read < FRESH_SECONDS and not any(_problems(uses, given, own, cells, call.tenant)):
        return
    cells = [member for member, _ in await members.live(storage.store, storage.trust) if not member.draining]
    _listed[storage] = time.monotonic(), cells
    if problems := list(_problems(uses, given, own, cells, call.tenant))[:MAX_PROBLEMS]:
        raise Invalid("\n".join(text for text, _ in problems), problems[0][1])


def _problems(
    uses: list[_Use], given: Json, own: list[Member], live: list[Member], tenant: str
) -> Iterator[tuple[str, str]]:
    """Each with the field of the request that is at fault. Only a serving cell takes another's steps."""
    cells = own + [cell for cell in live if cell.url or not own]
    for use in uses:
        if (objections := _objections(use, given, cells, tenant)) and None not in objections:
            whose, field = ("the run's", "input") if use.names is None else ("the node's", "workflow")
            yield f"{use.place}: the skill {use.skill!r} {objections[0]}: correct {whose} `input`", field


def _objections(use: _Use, given: Json, cells: Sequence[Member], tenant: str) -> list[str | None]:
    """One for each cell that would run the skill for this tenant."""
    names = use.names if use.names is not None else given or ()
    if use.names is None and not isinstance(given, dict | None):
        return [None]
    return [
        cell.parameters[use.skill].objection(names)
        for cell in cells
        if use.skill in cell.parameters and permits(cell.access, f"skill:{use.skill}", tenant, use.workflow)
    ]


@lru_cache(KEPT_PLANS)
def _uses(workflow: Workflow) -> list[_Use]:
    """The calls whose arguments' names are known before the run starts."""
    uses, certain = [], _certain(workflow.graph)
    for member in workflow.family().values():
        for node in member.by_address.values():
            if not isinstance(node.settings, Skill):
                continue
            source = None if node.input is None else node.input.source
            place = ("" if member is workflow else f"{member.name}: ") + ".".join(node.address)
            use = _Use(node.settings.skill, None, member.name, node.id, place)
            if isinstance(source, dict | None):
                uses.append(use._replace(names=tuple(source or ())))
            elif node.id in certain and workflow.graph.nodes[node.id] is node:
                uses += [use] if _RUN_INPUT.fullmatch(str(source)) else []
    return uses


@lru_cache(KEPT_PLANS)
def _unlike(workflow: Workflow) -> list[_Use]:
    """One of each set of calls that a cell must judge alike."""
    return list({(use.skill, use.names, use.workflow): use for use in _uses(workflow)}.values())


def _certain(graph: Graph) -> set[str]:
    """The nodes that every run must get through. One on a branch may be meant for other inputs."""
    waiting = {name: len(edges) for name, edges in graph.incoming.items()}
    reached, certain = [name for name, count in waiting.items() if not count], set()
    while reached:
        edges = graph.outgoing[name := reached.pop()]
        if all(edge.case is None for edge in edges):
            certain.add(name)
        for edge in edges if graph.nodes[name].end is None else ():
            if edge.case is None and edge.when is None:
                waiting[edge.target] -= 1
                reached += [] if waiting[edge.target] else [edge.target]
    return certain
