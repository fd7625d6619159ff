import asyncio
from types import SimpleNamespace

import pytest

from cellmesh.coordinator.driver.scanner import RunScanner
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.clock import Clock
from cellmesh.coordinator.runs.owners import member_key
from cellmesh.journal.store.contract import Put
from tests.simulation.store import Connection, Database, SoundWire


async def turns(number):
    for _ in range(number):
        await asyncio.sleep(0)


def coordinator_on(store, considered):
    return SimpleNamespace(
        storage=SimpleNamespace(store=store, clock=Clock()),
        session=SimpleNamespace(lease=1),
        owned_runs={"driven": None},
        overflowed=False,
        consider=considered.append,
    )


async def test_the_sweep_finds_orphans_and_runs_that_this_cell_owns_without_knowing():
    store, considered = Connection(Database(), SoundWire()), []
    owners = {"driven": b"1", "claimed-late": b"1", "elsewhere": b"2", "of-the-dead": b"3"}
    await store.commit([Put(member_key(lease), b"") for lease in (1, 2)])
    await store.commit([Put(keys.owner(run), lease) for run, lease in owners.items()])
    await store.commit([Put(keys.live(run), b"") for run in (*owners, "orphan")])
    watching = asyncio.create_task(RunScanner(coordinator_on(store, considered)).watch())
    await turns(50)
    watching.cancel()
    await asyncio.wait([watching])
    assert considered == ["claimed-late", "of-the-dead", "orphan"]


@pytest.mark.parametrize("turns_between", range(4))
async def test_it_stops_when_cancelled_just_as_a_sweep_is_asked_for(turns_between):
    """A cell that wakes from a freeze learns both at once, and cannot join again until this has ended."""
    scanner = RunScanner(coordinator_on(Connection(Database(), SoundWire()), []))
    watching = asyncio.create_task(scanner.watch())
    await turns(50)
    scanner.sweep_soon()
    await turns(turns_between)
    watching.cancel()
    await turns(50)
    assert watching.cancelled()
