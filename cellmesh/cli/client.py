"""How a client command reaches its mesh. Each field of `Target` is an option of every such command."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import typer

import cellmesh
from cellmesh.cell.client.client import Client as Client
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.remotes.gateway import Gateway
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cli.options import WHERE, Place
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.executors.effects.config import load_secrets


@dataclass(frozen=True)
class Target(Place):
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Go through this cell, with the secret in CELLMESH_CLIENT_SECRET. Default: CELLMESH_URL.",
            rich_help_panel=WHERE,
        ),
    ] = None
    client_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The caller. Default: CELLMESH_CLIENT_ID.", rich_help_panel=WHERE),
    ] = None
    tenant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Without --url: the tenant to act in.", rich_help_panel=WHERE),
    ] = None

    @property
    def address(self) -> str | None:
        """Of the cell to go through. `--store` outweighs CELLMESH_URL."""
        return self.url or (None if self.store else os.environ.get("CELLMESH_URL") or None)

    @property
    def exists(self) -> bool:
        """Whether there is a mesh to ask."""
        return self.address is not None or self.home.exists

    def flags(self) -> list[str]:
        given = {"--url": self.url, "--client-id": self.client_id, "--tenant": self.tenant}
        return [*super().flags(), *(word for flag, value in given.items() if value for word in (flag, value))]

    @asynccontextmanager
    async def client(self, *, create: bool = False, call_remotes: bool = False) -> AsyncIterator[Client]:
        """With `create`, a home that is missing is made. With `call_remotes`, it loads their secrets."""
        if (address := self.address) is not None:
            if self.tenant or self.store:
                raise Invalid("a caller has its own tenant and store: give neither together with a URL")
            plain = os.environ.get("CELLMESH_ALLOW_HTTP") == "1"
            async with cellmesh.connect(address, client_id=self.client_id, allow_http=plain) as client:
                yield client
            return
        if create:
            self.home.create()
        async with self.storage() as storage:
            config = self.settings()
            async with aclosing(
                Gateway(storage, config.remotes, load_secrets(config) if call_remotes else {})
            ) as gateway:
                yield LocalClient(storage, tenant=self.tenant or DEFAULT_TENANT, gateway=gateway)
