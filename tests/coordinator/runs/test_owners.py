"""Ownership ends with a cell's lease, although no key of a run is on that lease."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.worker.skills import Skills
from cellmesh.coordinator.runs import keys, owners
from cellmesh.executors.functions.loading import load
from cellmesh.journal.store.contract import Put
from tests.support.runs import Bench, until
from tests.support.stores import keys_under
from tests.support.waits import site_fixture  # noqa: F401

STEP = "nodes: {one: {type: skill, skill: work}}"
WAIT = "nodes: {busy: {type: skill, skill: work}, ask: {type: inbox, agent: desk}}"


@pytest.fixture(params=["sqlite", "etcd"])
def address(request):
    return request.getfixturevalue("etcd_address") if request.param == "etcd" else None


@asynccontextmanager
async def running(folder, address):
    """A cell that will not notice the end of its lease for a long time. Its skill waits for `bench.gate`."""
    home, config = Home(folder / "home").create(), configure(store=address, lease_ttl=3600)
    async with connected(home, config) as storage:
        bench = Bench(folder, LocalClient(storage))
        bench.store, bench.gate = storage.store, asyncio.Event()

        async def work():
            await bench.gate.wait()

        bench.cell = Cell(home, config, storage, embedded_identity(home, config), Skills(load(work)))
        async with bench.cell.running():
            yield bench


async def end_lease(bench, run):
    """Once the run's step has begun."""
    await until(lambda: bench.entries(run, "executing"))
    await bench.cell.session.membership.revoke()


async def test_runs_and_their_messages_put_nothing_on_a_lease(tmp_path, address, monkeypatch):
    async with running(tmp_path, address) as bench:
        commit, written = bench.store.commit, []

        def noting(writes, conditions=()):
            written.extend(write for write in writes if isinstance(write, Put))
            return commit(writes, conditions)

        monkeypatch.setattr(bench.store, "commit", noting)
        runs = [await bench.start(WAIT) for _ in range(5)]
        for _ in runs:
            await bench.client.send("desk", "hello")
        for run in runs:
            await until(lambda run=run: bench.entries(run, "message"))

        assert len(await keys_under(bench.store, keys.OWNERS)) == len(runs)
        assert any(put.key.startswith("claim/") for put in written)
        assert [put.key for put in written if put.lease and not put.key.startswith("turn/")] == []


async def test_the_end_of_a_lease_fences_a_run_whose_owner_key_is_still_there(tmp_path, address, monkeypatch):
    async with running(tmp_path, address) as bench:
        monkeypatch.setattr(bench.cell.session.scanner, "_sweep", lambda: asyncio.sleep(0))
        run = await bench.start(STEP)
        await end_lease(bench, run)
        before = await keys_under(bench.store, keys.journal(run))
        bench.gate.set()
        await until(lambda: bench.cell.owned_run(run) is None)

        assert await bench.store.get(keys.owner(run)) is not None
        assert await keys_under(bench.store, keys.journal(run)) == before


async def test_a_cell_whose_lease_has_ended_claims_no_run_and_stops_trying(tmp_path, address):
    async with running(tmp_path, address) as bench:
        bench.gate.set()
        await bench.cell.session.membership.revoke()
        run = await bench.start(STEP)
        bench.cell.session.coordinator.consider(run)
        await until(lambda: bench.cell.owned_run(run) is None)

        assert await keys_under(bench.store, keys.OWNERS) == []
        assert await keys_under(bench.store, keys.journal(run)) == []


async def test_a_sender_does_not_wait_for_an_owner_whose_lease_has_ended(site):
    run = await site.start("nodes: {ask: {type: inbox, link: true}}")
    await site.reached(run, "waiting")
    await site.down()
    await site.storage.store.commit([Put(keys.owner(run), b"404")])
    await site.client.signal(run, node="ask")

    await site.up()
    assert (await site.finish(run)).status == "completed"


async def test_the_sweep_deletes_the_owner_keys_and_claims_of_an_ended_lease_and_no_others(mesh):
    store, dead = mesh.store, [f"dead-{number}" for number in range(2 * owners.DELETES_AT_ONCE + 1)]
    await store.commit([Put(owners.member_key(1), b"")])
    fence = await store.commit([Put(keys.owner("kept"), b"1"), Put(keys.owner("lost"), b"2")])
    await asyncio.gather(*(store.commit([Put(keys.owner(run), b"2")]) for run in dead))
    claims = {"kept": ("kept", fence), "earlier": ("kept", fence - 1), "lost": ("lost", fence)}
    await store.commit([Put(owners.CLAIMS + name, owners.claimant(*whose)) for name, whose in claims.items()])

    async def swept():
        """The cell sweeps too, and a batch that both touch is left for the next sweep."""
        assert await owners.sweep(store) == {"kept": b"1"}
        return await keys_under(store, keys.OWNERS) + await keys_under(store, owners.CLAIMS)

    assert ["owner/kept", "claim/kept"] in [await swept() for _ in range(3)]
