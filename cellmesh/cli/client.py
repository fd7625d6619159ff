"""How a client command reaches its mesh. Each field of `Target` is an option of every such command."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from cellmesh.cell.service.client import LocalClient
from cellmesh.cli.options import Place

Client = LocalClient


@dataclass(frozen=True)
class Target(Place):
    @property
    def exists(self) -> bool:
        """Whether there is a mesh to ask."""
        return self.home.exists

    @asynccontextmanager
    async def client(self, *, create: bool = False) -> AsyncIterator[Client]:
        """With `create`, a home that is missing is made."""
        if create:
            self.home.create()
        async with self.storage() as storage:
            yield LocalClient(storage)
