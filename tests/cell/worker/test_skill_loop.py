import asyncio
import contextvars
import sys
import threading

import pytest

from cellmesh.cell.worker.skill_loop import SkillLoop


@pytest.fixture
def moved():
    loop = SkillLoop()
    yield loop.moved
    loop.close()


async def test_a_skill_that_blocks_leaves_its_caller_running_and_sees_its_context(moved):
    name, began, go = contextvars.ContextVar("name"), threading.Event(), threading.Event()

    async def blocks(suffix):
        began.set()
        return go.wait(60) and name.get() + suffix

    name.set("attempt")
    call = asyncio.create_task(moved(blocks)(suffix="!"))
    await asyncio.to_thread(began.wait)
    go.set()
    assert await call == "attempt!"


async def test_a_cancelled_skill_may_still_give_its_result(moved):
    began = threading.Event()

    async def stubborn():
        try:
            began.set()
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "done after all"

    call = asyncio.create_task(moved(stubborn)())
    await asyncio.to_thread(began.wait)
    call.cancel()
    assert await call == "done after all"


async def test_a_skill_that_exits_does_not_stop_the_loop(moved):
    async def exits():
        sys.exit(3)

    for _ in range(2):
        with pytest.raises(SystemExit):
            await moved(exits)()
