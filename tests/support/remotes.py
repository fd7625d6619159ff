"""Two meshes in this process, each with its own store, root key and HTTP port, and faults between them."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web

from cellmesh.cell import api
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.remotes.notice_sender import keep_delivering
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import keys, remote_links
from tests.support.api import QUICK, document
from tests.support.needs import free_port
from tests.support.runs import Bench, until

NEVER = 3600
"""Seconds between polls, for a test that only notices can pass."""
SHIP = document(
    "ship",
    [{"from": "pack", "to": "post"}],
    {"output": "${{ nodes.post }}"},
    pack={"type": "inbox", "link": True, "set": {"stage": "packed", "private": 1}},
    post={"type": "inbox", "link": True, "set": {"stage": "posted"}},
)
ASK = document("ask", metadata={"output": "${{ nodes.ask }}"}, ask={"type": "inbox", "link": True})


def parent(workflow="ask", remote="far", metadata=None, **settings):
    step = {"type": "subgraph", "remote": remote, "workflow": workflow, **settings}
    return document("order", metadata={"output": "${{ nodes.child }}", **(metadata or {})}, child=step)


def lending(secret_file, **remotes):
    """The config of a cell whose default tenant may use the secret `partner`."""
    return {
        "secrets": {"partner": {"file": str(secret_file)}},
        "remotes": {"secrets": {"partner": ["default"]}, **remotes},
    }


class Side(Bench):
    """`fault(request, handler)` answers in place of the API. `seen` has each request's path and status."""

    fault = None

    async def begin(self, workflow, input=None, **options):
        return (await self.client.start(workflow, input, **options)).id

    async def all_runs(self):
        return (await self.client.runs()).runs[::-1]

    async def links(self):
        return [
            remote_links.decode(item.value)
            for item in (await self.storage.store.range(remote_links.LINKS)).items
        ]

    async def attached(self, run, other_than=None):
        """The id of the run's remote child, once its link has it too."""

        async def found():
            ours = [link.remote_run for link in await self.links() if link.parent == run]
            return next((each for each in ours if each != other_than), None)

        return await until(found)

    async def parked(self, run):
        async def ownerless():
            return await self.storage.store.get(keys.owner(run)) is None

        await until(ownerless)

    async def answer(self, run, message=None):
        step = await self.step(run, "message")
        await self.client.signal(run, message, node=step.node)

    async def becomes(self, run, status):
        async def so():
            return (await self.client.get(run)).status == status

        await until(so)


async def away(request, handler):
    return web.Response(status=503)


@asynccontextmanager
async def side(folder, settings, tls=None):
    folder.mkdir(exist_ok=True)
    port = free_port()
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    (folder / "cell.json").write_text(json.dumps(settings))
    home, config = Home(folder / "home").create(), configure(folder / "cell.json", lease_ttl=20)
    async with AsyncExitStack() as stack:
        storage = await stack.enter_async_context(connected(home, config))

        async def deliver(storage, session):
            await keep_delivering(storage, session, settings=config.remotes)

        cell = Cell(
            home, config, storage, embedded_identity(home, config), {}, url=url, background_tasks=[deliver]
        )
        made = Side(folder, LocalClient(storage, cell))
        made.storage, made.cell, made.url, made.seen = storage, cell, url, []

        @web.middleware
        async def faulty(request, handler):
            response = await (made.fault(request, handler) if made.fault else handler(request))
            made.seen.append((request.path, response.status))
            return response

        app = web.Application(middlewares=[faulty])
        api.mount(app, storage, cell, config.api)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        made.http = await stack.enter_async_context(aiohttp.ClientSession(url))
        await stack.enter_async_context(cell.running())
        yield made


async def admit(far, folder, proofs=("asserted",)):
    """Publish the children, add the caller `near`, and give the file that has its secret."""
    for workflow in (QUICK, ASK, SHIP):
        await far.client.publish(workflow)
    file = folder / "secret"
    file.write_text((await far.client.add_caller("near", proofs=proofs)).client_secret)
    return file


async def join(near, url, name="far", **settings):
    given = {"url": url, "client_id": "near", "secret": "partner", "timeout": 30} | settings
    return await near.client.save_remote(name, **given)


@asynccontextmanager
async def pair(folder, there=None, **here):
    """`here` and `there` are the `remotes:` settings of the parent's mesh and of the child's."""
    async with side(folder / "far", {"remotes": there or {}}) as far:
        secret = await admit(far, folder)
        async with side(folder / "near", lending(secret, **{"poll_seconds": 0.05} | here)) as near:
            assert (await join(near, far.url)).warning is None
            yield near, far
