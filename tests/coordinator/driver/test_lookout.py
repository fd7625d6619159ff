import asyncio
from types import SimpleNamespace

import pytest

from cellmesh.coordinator.driver.lookout import Lookout
from tests.simulation.store import Connection, Database, SoundWire


async def turns(number):
    for _ in range(number):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns_between", range(4))
async def test_it_stops_when_cancelled_just_as_it_is_stirred(turns_between):
    """A cell that wakes from a freeze learns both at once, and cannot join again until this has ended."""
    storage = SimpleNamespace(store=Connection(Database(), SoundWire()))
    lookout = Lookout(SimpleNamespace(storage=storage, overflowed=False))
    watching = asyncio.create_task(lookout.watch())
    await turns(50)
    lookout.stir()
    await turns(turns_between)
    watching.cancel()
    await turns(50)
    assert watching.cancelled()
