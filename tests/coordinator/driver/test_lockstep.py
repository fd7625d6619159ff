import asyncio
from contextvars import ContextVar

from cellmesh.coordinator.driver.lockstep import Lockstep, Place, Stager


async def test_tasks_that_are_woken_together_go_on_in_one_callback_and_keep_their_own_variables():
    lockstep, own, done = Lockstep(), ContextVar("own"), []
    places = {name: Place(lockstep) for name in "abc"}

    async def drive(name):
        own.set(name)
        await places[name].sleep()
        done.append(own.get())
        lockstep.add(lambda: done.append(name.upper()))

    def wake():
        lockstep.run(lambda: [places[name].wake() for name in "cab"])
        done.append("next callback")

    tasks = [asyncio.create_task(drive(name)) for name in places]
    asyncio.get_running_loop().call_soon(wake)
    await asyncio.gather(*tasks)
    assert done == [*"cabCAB", "next callback"]


async def test_stages_that_are_ready_together_are_taken_in_turn():
    lockstep, done = Lockstep(), []

    def stages(name, count):
        for stage in range(count):
            done.append(f"{name}{stage}")
            yield None

    await asyncio.gather(*(Stager(lockstep).run(stages(*each)) for each in (("a", 3), ("b", 1), ("c", 2))))
    assert done == ["a0", "b0", "c0", "a1", "c1", "a2"]


async def test_stages_fail_their_own_task_and_end_when_it_is_cancelled():
    lockstep, done = Lockstep(), []
    places = [Place(lockstep) for _ in range(3)]

    def stages(number):
        yield places[number]
        done.append(1 / (number - 1))

    tasks = [asyncio.create_task(Stager(lockstep).run(stages(number))) for number in range(3)]
    while not all(place.resume for place in places):
        await asyncio.sleep(0)
    for place in places:
        place.wake()
    tasks[0].cancel()
    cancelled, failed, _ = await asyncio.gather(*tasks, return_exceptions=True)
    assert (type(cancelled), type(failed), done) == (asyncio.CancelledError, ZeroDivisionError, [1])


async def test_an_error_that_is_no_exception_also_reaches_the_task():
    def stages():
        yield None
        raise asyncio.CancelledError

    task = asyncio.create_task(Stager(Lockstep()).run(stages()))
    await asyncio.wait([task], timeout=10)
    assert task.cancelled()
