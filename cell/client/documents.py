"""Reading documents where the client is, with what they include from files and from the mesh."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Protocol, TypeAlias

from msgspec import Struct, field

from cellmesh.cell.client.errors import Invalid
from cellmesh.dsl.load import DocumentError, load_data, load_file, restore
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.encoding import digest

KEPT_WORKFLOWS = 128

Document: TypeAlias = os.PathLike[str] | str | Mapping[str, Json] | Workflow
"""A path, the name of a published workflow, or a document's data."""


def published_name(document: Document) -> str | None:
    named = isinstance(document, str) and not document.lower().endswith((".yaml", ".yml", ".json"))
    return str(document) if named else None


def sources_of(workflow: Workflow) -> tuple[str, ...]:
    """Its own comes first."""
    return tuple(member.source.decode() for member in workflow.family().values())


async def from_sources(texts: Sequence[str]) -> Workflow:
    sources = {digest(text.encode()): text.encode() for text in texts}
    return await asyncio.to_thread(restore, next(iter(sources)), sources, NODE_TYPES)


class Published(Protocol):
    """None means that there is no such thing."""

    async def workflow(self, name: str) -> Workflow | None: ...

    async def contract(self, name: str) -> Json: ...


class _Fetched(Struct):
    """A `Resolver` over what has been fetched so far."""

    workflows: dict[str, Workflow | None] = field(default_factory=dict)
    contracts: dict[str, Json] = field(default_factory=dict)

    def workflow(self, name: str) -> Workflow | None:
        return self.workflows.get(name)

    def contract(self, name: str) -> Json | None:
        return self.contracts.get(name)


class Documents:
    def __init__(self, published: Published) -> None:
        self._published = published
        self._files: OrderedDict[Path, tuple[Workflow, dict[Path, bytes]]] = OrderedDict()
        self._reading = asyncio.Lock()

    async def read(self, document: Document) -> Workflow:
        """Text is taken for a path. Raises `DocumentError`."""
        if isinstance(document, Workflow):
            return document
        if isinstance(document, Mapping):
            return await self.from_data(dict(document))
        if not isinstance(document, str | os.PathLike):
            raise Invalid("workflow must be a path, a published name or a document's data", "workflow")
        return await self._from_file((document if isinstance(document, Path) else Path(document)).absolute())

    async def from_data(self, document: Json) -> Workflow:
        """This never opens a file."""
        return (await self._load(lambda known: load_data(document, NODE_TYPES, known)))[0]

    async def _from_file(self, path: Path) -> Workflow:
        """A file is parsed again only if its bytes, or those of a file that it includes, have changed."""
        async with self._reading:
            if (kept := self._files.get(path)) is not None and all(starmap(_holds, kept[1].items())):
                return kept[0]
            files: list[Path] = []
            before = _contents([path, *(kept[1] if kept else ())])
            workflow, fetched = await self._load(
                lambda known: load_file(path, NODE_TYPES, known, files=files)
            )
            after = _contents([path, *files])
            # What it takes from the mesh may be published again, and a file may have changed as it was read.
            steady = all(before.get(file, data) == data for file, data in after.items())
            if steady and not (fetched.workflows or fetched.contracts):
                self._files[path] = workflow, after
                if len(self._files) > KEPT_WORKFLOWS:
                    self._files.popitem(last=False)
            return workflow

    async def _load(self, load: Callable[[_Fetched], Workflow]) -> tuple[Workflow, _Fetched]:
        """The loader cannot wait for the mesh, so it says what it lacks and is run again."""
        known = _Fetched()
        while True:
            try:
                return await asyncio.to_thread(load, known), known
            except DocumentError as error:
                asked = len(known.workflows) + len(known.contracts)
                for include in error.unresolved:
                    if include.contract:
                        known.contracts[include.name] = await self._published.contract(include.name)
                    else:
                        known.workflows[include.name] = await self._published.workflow(include.name)
                if asked == len(known.workflows) + len(known.contracts):
                    raise


def _holds(file: Path, data: bytes) -> bool:
    """In three system calls, since each gives up the interpreter lock and every start makes them."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)  # It may be a pipe by now.
        try:
            return os.pread(descriptor, len(data) + 1, 0) == data
        finally:
            os.close(descriptor)
    except OSError:
        return False


def _contents(files: list[Path]) -> dict[Path, bytes]:
    try:
        return {file: file.read_bytes() for file in files if file.is_file()}
    except OSError:
        return {}
