"""A real cell in this process, with its HTTP API on a loopback port."""

from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web

import cellmesh
from cellmesh.cell import api
from cellmesh.cell.api.settings import ApiSettings
from cellmesh.cell.config import configure
from cellmesh.cell.console import files
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.runtime.skill_hosts import started
from cellmesh.cell.service.local_client import LocalClient

ALL = ("read", "drive", "admin")


def document(name="flow", edges=(), metadata=None, **nodes):
    head = {"name": name, **(metadata or {})}
    return {"cellmesh": 1, "metadata": head, "nodes": nodes, "edges": list(edges)}


QUICK = document("quick", metadata={"output": "${{ input }}"}, go={"type": "parallel"})
LINK = document("link", ask={"type": "inbox", "link": True})


class Site:
    def __init__(self, stack, home, storage, cell, url, http):
        self._stack, self.home, self.storage, self.cell = stack, home, storage, cell
        self.url, self.http = url, http

    def local(self, tenant="default"):
        return LocalClient(self.storage, self.cell, tenant)

    async def credentials(self, name, tenant="default", scopes=ALL, proofs=("asserted", "signature"), **more):
        made = await self.local(tenant).add_caller(name, scopes=scopes, proofs=proofs, **more)
        return {"client_id": made.caller.client_id, "client_secret": made.client_secret}

    async def client(self, name, **options):
        credentials = await self.credentials(name, **options)
        return await self._stack.enter_async_context(cellmesh.connect(self.url, **credentials))

    async def bearer(self, name, **options):
        form = {"grant_type": "client_credentials", **await self.credentials(name, **options)}
        async with self.http.post("/oauth/token", data=form) as answer:
            return {"Authorization": f"Bearer {(await answer.json())['access_token']}"}


@asynccontextmanager
async def served(folder, clearance=None, *, console=False, skills=(), cell=None, **settings):
    """`cell` has keys of the cell's config, and `settings` those of its API."""
    home = Home(folder / "home").create()
    config = configure(**{"name": "api", "clearance": clearance, "lease_ttl": 20} | (cell or {}))
    async with AsyncExitStack() as stack:
        hosted = await stack.enter_async_context(started(config, skills)) if skills else None
        storage = await stack.enter_async_context(connected(home, config))
        cell = Cell(home, config, storage, embedded_identity(home, config), hosted)
        await stack.enter_async_context(cell.running())
        app = web.Application()
        api.mount(app, storage, cell, ApiSettings(**settings))
        if console:
            files.mount(app)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        site = Site(
            stack, home, storage, cell, url, await stack.enter_async_context(aiohttp.ClientSession(url))
        )
        site.app = app
        yield site
