import asyncio
from contextvars import ContextVar

import pytest

from cellmesh.coordinator.driver.lockstep import Lockstep, Place


async def test_tasks_that_are_ready_together_take_each_stage_in_turn_and_keep_their_own_variables():
    lockstep, own, done = Lockstep(), ContextVar("own"), []

    async def drive(name, stages):
        place = Place(lockstep)
        own.set(name)
        await place.join()
        for stage in range(stages):
            done.append(f"{own.get()}{stage}")
            await place.next_stage()

    await asyncio.gather(drive("a", 3), drive("b", 1), drive("c", 2))
    assert done == ["a0", "b0", "c0", "a1", "c1", "a2"]


@pytest.mark.parametrize("wait", [Place.sleep, Place.join])
async def test_a_task_that_is_cancelled_or_fails_disturbs_no_other(wait):
    lockstep = Lockstep()

    async def drive(wait, divisor):
        await wait(Place(lockstep))
        return 1 / divisor

    tasks = [asyncio.create_task(drive(*each)) for each in ((wait, 1), (Place.join, 0), (Place.join, 1))]
    await asyncio.sleep(0)
    tasks[0].cancel()
    cancelled, failed, result = await asyncio.gather(*tasks, return_exceptions=True)
    assert (type(cancelled), type(failed), result) == (asyncio.CancelledError, ZeroDivisionError, 1)
