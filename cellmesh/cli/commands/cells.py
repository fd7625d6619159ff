"""Who is in the mesh, and where the ladder would put a step."""

from pathlib import Path
from typing import Annotated, cast

import typer

from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.wire.errors import Invalid
from cellmesh.cell.worker import members
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.machine import Executor
from cellmesh.placement.explain import reasons
from cellmesh.placement.ladder import Choice, choose, describe_offer
from cellmesh.placement.needs import Needs

LISTED_NODES = 20

app = typer.Typer()


@command(app, Panel.MESH)
async def cells(place: Place, as_json: AsJson = False) -> None:
    """List the live cells, with what their certificates say."""
    async with place.storage() as storage:
        live = sorted(await members.live(storage.store, storage.trust), key=lambda pair: pair[0].name)
    listed = [
        {
            "name": cell.name,
            "state": "embedded" if member.url is None else "draining" if member.draining else "ready",
            "url": member.url,
            "busy": cell.busy,
            "slots": cell.slots,
            "topology": cell.topology,
            "clearance": cell.clearance,
            "gpu": cell.gpu,
            "models": sorted(cell.models),
            "data": sorted(cell.data),
            "cost": cell.cost,
            "offers": sorted(cell.offers),
        }
        for member, cell in live
    ]
    if as_json:
        output.emit(listed)
    elif not listed:
        output.say("No cell is running. Start one with `cellmesh cell`, or several with `cellmesh dev`.")
    else:
        rows = []
        for (_, cell), facts in zip(live, listed, strict=True):
            labels = ",".join(f"{key}={value}" for key, value in cell.topology.items())
            skills = sum(offer.startswith("skill:") for offer in cell.offers)
            load = f"{cell.busy}/{cell.slots}"
            rows.append([cell.name, facts["state"], facts["url"], load, skills, cell.clearance, labels])
        output.table(["name", "state", "url", "busy", "skills", "clearance", "topology"], rows)


@command(app, Panel.MESH)
async def explain(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow document.")],
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node's id.")],
    place: Place,
    as_json: AsJson = False,
) -> None:
    """Say which of the serving cells would get a node now, and why. Exit 1 if none would."""
    async with place.storage() as storage:
        workflow = await Definitions(storage, DEFAULT_TENANT).documents.read(file)
        live = await members.live(storage.store, storage.trust)
        levels = storage.trust.levels
    serving = {cell.name: cell for member, cell in live if member.url is not None and not member.draining}
    found, needs = _node(workflow, node), Needs(workflow, levels, published=True)
    offers = dict.fromkeys(effect.offer for effect in cast(Executor, found.settings).needs())
    wanted = [needs.step(found, offer) for offer in offers] or [needs.coordinator]
    choices = [choose(need, serving.values(), levels) for need in wanted]
    verdicts = []
    for choice in choices:
        order = [*(cell.name for cell in choice.ranked), *sorted(choice.excluded)]
        why = {name: reasons(choice.need, serving[name], levels) for name in order}
        verdicts.append(
            {
                "need": choice.need,
                "summary": choice.summary(),
                "chosen": choice.ranked[0].name if choice.ranked else None,
                "decided_by": choice.decided_by,
                "cells": [{"name": n, "excluded": choice.excluded.get(n), "reasons": why[n]} for n in order],
            }
        )
        if not as_json:
            output.say(*_heading(node, choice))
            for name in order:
                output.say("", f"{name}: excluded by {rung}" if (rung := choice.excluded.get(name)) else name)
                output.say(*(f"  {'yes' if r.met else 'no ':3}  {r.rung:9}  {r.text}" for r in why[name]))
    if as_json:
        output.emit({"node": node, "steps": verdicts})
    if not all(choice.ranked for choice in choices):
        raise typer.Exit(Exit.BAD)


def _heading(node: str, choice: Choice) -> list[str]:
    offer = choice.need.offer
    what = (
        "only decides, so it runs on the run's coordinator"
        if offer is None
        else f"needs {describe_offer(offer)}"
    )
    lines = [f"{node} {what}. {choice.summary()}"]
    if offer is not None and choice.ranked:
        if len(choice.ranked) == 1 or choice.decided_by:
            rung = f", on the rung {choice.decided_by}" if choice.decided_by else ""
            lines.append(f"It would go to {choice.ranked[0].name}{rung}.")
        else:
            lines.append(
                f"The best are level: the run's coordinator if it is one, else {choice.ranked[0].name}."
            )
    return lines


def _node(workflow: Workflow, name: str) -> Node:
    nodes = {".".join(address): node for address, node in workflow.by_address.items()}
    matches = [name] if name in nodes else [path for path, node in nodes.items() if node.id == name]
    if len(matches) != 1:
        known = ", ".join((matches or [node.id for node in nodes.values()])[:LISTED_NODES])
        raise Invalid(
            f"{workflow.name} has {len(matches) or 'no'} nodes named {quoted(name)}: use one of {known}"
        )
    return nodes[matches[0]]
