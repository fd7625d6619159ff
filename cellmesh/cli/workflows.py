"""Reading a workflow for a command, whether or not there is a mesh yet. Nothing here makes a home."""

from collections.abc import Sequence
from pathlib import Path

from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cli.options import Place
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.dsl.faults import DocumentError, Fault, Finding, quoted
from cellmesh.dsl.load import load_file
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.placement.ladder import DEFAULT_LEVELS
from cellmesh.placement.needs import Needs


def source(argument: str) -> Path | str:
    """A file, or else the name of a published workflow."""
    path = Path(argument)
    looks_like_file = path.suffix.lower() in (".yaml", ".yml", ".json") or "/" in argument
    return path if looks_like_file or path.is_file() else argument


def levels(place: Place) -> Sequence[str]:
    return place.home.trust().levels if place.home.exists else DEFAULT_LEVELS


async def read(place: Place, where: Path | str, tenant: str = DEFAULT_TENANT) -> Workflow:
    """The store is opened only for what is published."""
    if isinstance(where, Path):
        try:
            return load_file(where, NODE_TYPES)
        except DocumentError as error:
            if not (error.unresolved and place.home.exists):
                raise
    elif not place.home.exists:
        raise NotFound(f"{quoted(where)} is not a file, and nothing is published in {place.home.path}")
    async with place.storage() as storage:
        definitions = Definitions(storage, tenant)
        return await (
            definitions.documents.read(where)
            if isinstance(where, Path)
            else definitions.named(where, or_file=True)
        )


def warnings(workflow: Workflow) -> list[Fault]:
    return [warning for member in workflow.family().values() for warning in member.warnings]


def needs(place: Place, where: Path | str, workflow: Workflow, *, published: bool = False) -> Needs:
    """Raises `DocumentError` for a placement that no cell could ever fit."""
    found = Needs(workflow, levels(place), published=published or isinstance(where, str))
    if faults := found.faults():
        raise DocumentError(Fault(str(where), 0, 0, fault) for fault in faults)
    return found


def placed(top: Workflow, member: Workflow, node: Node, found: Finding) -> Finding:
    """A finding about a node of `top`, or of a document that it includes, as one of `top`'s file."""
    if member is top:
        return Finding((*node.address, *found.place), found.message, found.hint)
    return Finding((), f"subgraph {member.name!r}, {'.'.join(node.address)}: {found.message}", found.hint)
