"""Runs that wait for people, mail and operators: with a cell, without one, and across restarts."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import cellmesh
from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.driver import driver
from cellmesh.coordinator.runs import keys
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.store.contract import scan
from tests.support.replays import replay_store
from tests.support.runs import Bench, until


class Site(Bench):
    """One client that outlives the cells of its home. The skill `do` logs its calls and obeys them."""

    def __init__(self, folder, storage, store):
        super().__init__(folder, LocalClient(storage))
        self.storage, self._store = storage, store
        self.calls = []
        """The `name` of each call of `do`."""
        self.seen = {}
        """By name, the `value` of its latest call."""
        self.faults = {}
        """By name, what the next calls raise."""
        self.keys = []
        self._cell = AsyncExitStack()
        self._file = asyncio.Lock()

    async def start(self, text, input=None, **options):
        async with self._file:
            return await super().start(text, input, **options)

    async def up(self, **options):
        async def do(name, value=None, hang=False):
            self.calls.append(name)
            self.keys.append(cellmesh.context().effect_key)
            self.seen[name] = value
            if self.faults.get(name):
                raise self.faults[name].pop(0)
            if hang:
                await asyncio.Event().wait()
            return name if value is None else value

        cell = cellmesh.open(self.home.path, skills=[do], store=self._store, **options)
        await self._cell.enter_async_context(cell)

    async def down(self):
        await self._cell.aclose()

    async def restart(self):
        await self.down()
        await self.up()

    def person(self, name, *roles):
        self.home.enroll(Purpose.PERSON, name, roles=roles)
        return self.home.person_identity(name)

    async def reached(self, run, kind, count=1):
        """Until the journal has this many entries of a kind. Gives them."""

        async def found():
            entries = await self.entries(run, kind)
            return entries if len(entries) >= count else None

        return await until(found)

    async def child(self, run, number=1):
        """The id of a child, once it exists."""
        child = (await self.reached(run, "child", number))[number - 1].detail["run"]
        await until(lambda: self.stored(keys.summary(child)))
        return child

    async def parked(self, run):
        async def gone():
            return not await self.stored(keys.live(run))

        await until(gone)

    async def stored(self, prefix):
        return [item.key async for item in scan(self.storage.store, prefix)]


@asynccontextmanager
async def site_in(folder, store=None):
    async with connected(Home(folder / "home").create(), Config(store=store)) as storage:
        site = Site(folder, storage, store)
        await site.up()
        try:
            yield site
        finally:
            await site.down()
        if store is not None:  # The store of a home is replayed after every test.
            await replay_store(storage)


@pytest.fixture(name="site")
async def site_fixture(tmp_path, monkeypatch):
    """Runs park at once, so that most waits in a test are also woken and replayed."""
    monkeypatch.setattr(driver, "IDLE_SECONDS", 0.02)
    async with site_in(tmp_path) as site:
        yield site


def do(name, more=""):
    """A node in YAML's flow style."""
    return f"{{type: skill, skill: do, input: {{name: {name}}}{', ' if more else ''}{more}}}"
