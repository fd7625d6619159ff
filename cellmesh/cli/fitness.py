"""Refusing, or warning of, a run that the live cells could not finish."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from cellmesh.cell.client.errors import ClientError, Invalid
from cellmesh.cli import output
from cellmesh.coordinator.plans import requirements
from cellmesh.dsl.faults import suggestion
from cellmesh.dsl.model import Workflow
from cellmesh.executors.machine import EffectKind, Executor
from cellmesh.placement.ladder import Candidate, Requirements, Rung, describe_offer, first_failed
from cellmesh.placement.needs import Needs

if TYPE_CHECKING:
    from cellmesh.cell.client.client import Client

MAX_PROBLEMS = 10


def check(
    workflow: Workflow,
    needs: Needs,
    cells: Sequence[Candidate],
    levels: Sequence[str],
    kinds: Collection[EffectKind] = tuple(EffectKind),
) -> None:
    """`cells` begins with this process's own. Only effects of these kinds are looked at."""
    places: dict[Requirements, str] = {}
    for need, where in requirements(workflow, needs):
        if need.offer is None or need.offer.partition(":")[0] in kinds:
            places.setdefault(need, where)
    problems = _problems(places, cells, levels)
    if lines := [line for _, line in zip(range(MAX_PROBLEMS), problems, strict=False)]:
        raise Invalid("\n".join(lines))


async def warn(mesh: "Client", document: Workflow | Path | str) -> None:
    """Of skills, tools and the like that no live cell has. It is no fault: one that has them may join."""
    # `run` imports this module before it has started its workers.
    from cellmesh.cell.client.client import read_document
    from cellmesh.cell.client.documents import from_sources
    from cellmesh.cell.client.requests import GetSources

    with suppress(ClientError):  # Only an admin may list the cells.
        if not (cells := [Candidate(cell.name, frozenset(cell.offers)) for cell in await mesh.cells()]):
            return
        if isinstance(document, str):
            document = await from_sources(await mesh.call(GetSources(name=document)))
        places: dict[Requirements, str] = {}
        for member in (await read_document(mesh, document)).family().values():
            for node in member.by_address.values():
                for effect in cast(Executor, node.settings).needs():
                    places.setdefault(Requirements(effect.offer), ".".join(node.address))
        output.warn(*islice(_problems(places, cells, ()), MAX_PROBLEMS))


def misfit(need: Requirements, cells: Sequence[Candidate], levels: Sequence[str]) -> str | None:
    """Why no cell fits, and what would make the first one fit."""
    rungs = [first_failed(need, cell, levels) for cell in cells]
    if None in rungs:
        return None
    if need.offer is not None and all(rung is Rung.OFFER for rung in rungs):
        return _missing(need.offer, cells)
    if need.offer is not None and all(rung in (Rung.OFFER, Rung.CODE) for rung in rungs):
        held = sorted({str(cell.code[need.offer]) for cell in cells if need.offer in cell.code})
        return (
            f"no live cell has {describe_offer(need.offer)} with the code {' or '.join(need.code)}. "
            f"They have {', '.join(held) or 'none'}. Start a cell with that code, or change the node's `code`"
        )
    own = cells[0]
    lacking = [(label, values) for label, values in need.topology if own.topology.get(label) not in values]
    wants = [f"{label}={' or '.join(values)}" for label, values in need.topology]
    flags = [f"--topology {label}={values[0]}" for label, values in lacking]
    if need.clearance is not None:
        wants.append(f"the clearance {need.clearance}")
        if first_failed(Requirements(clearance=need.clearance), own, levels):
            flags.append(f"--clearance {need.clearance}")
    if need.offer is not None and not own.has(need.offer):
        wants.append(describe_offer(need.offer))
        flags = []
    remedy = f"If this machine qualifies, add {' '.join(flags)}" if flags else "Start a cell that has them"
    return f"no live cell has {' and '.join(wants)}. {remedy}"


def _problems(
    places: dict[Requirements, str], cells: Sequence[Candidate], levels: Sequence[str]
) -> Iterator[str]:
    told = set()
    for need, where in places.items():
        if (problem := misfit(need, cells, levels)) and problem not in told:
            told.add(problem)
            yield f"{where}: {problem}"


def _missing(offer: str, cells: Sequence[Candidate]) -> str:
    kind, _, name = offer.partition(":")
    known = [
        each.removeprefix(f"{kind}:") for cell in cells for each in cell.offers if each.startswith(f"{kind}:")
    ]
    hint = suggestion(name, sorted(known))
    if kind == EffectKind.SKILL:
        remedy = "Mark it with @cellmesh.skill, and pass its file with --skills"
    else:
        remedy = "Declare it in a config file, and pass that with --config"
    return f"no live cell has {describe_offer(offer)}{f' ({hint})' if hint else ''}. {remedy}"
