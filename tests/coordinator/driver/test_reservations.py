"""A slot that was set aside for a step comes back, however its run leaves the cell."""

import asyncio

from cellmesh import skill
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.worker.skills import Skills
from cellmesh.coordinator.runs import keys
from cellmesh.executors.functions.loading import load
from cellmesh.journal.store.contract import Delete, Put
from tests.support.api import document
from tests.support.runs import until


async def test_a_run_that_is_lost_as_its_step_is_cancelled_keeps_no_slot(tmp_path, monkeypatch):
    home, config, lost = Home(tmp_path).create(), configure(slots=1), asyncio.Event()
    async with connected(home, config) as storage:
        client, commit = LocalClient(storage), storage.store.commit
        run = (await client.start(document(work={"type": "skill", "skill": "work"}))).id
        await client.cancel(run)

        async def loses_the_run_first(writes, conditions=()):
            if not lost.is_set() and any(
                isinstance(w, Put) and w.key == keys.segment(run, 0) for w in writes
            ):
                await commit([Delete(keys.owner(run))])
                lost.set()
            return await commit(writes, conditions)

        monkeypatch.setattr(storage.store, "commit", loses_the_run_first)
        cell = Cell(
            home,
            config,
            storage,
            embedded_identity(home, config),
            Skills(load(skill(lambda: 1, name="work"))),
        )
        async with cell.running():
            await lost.wait()
            await until(lambda: cell.owned_run(run) is None)
            assert not any(cell.session.dispatcher.reserved.values())
