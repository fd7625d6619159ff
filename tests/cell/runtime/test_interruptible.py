import asyncio

import pytest

from cellmesh.cell.runtime.interruptible import Interruptible


async def blocked(under_way):
    async def wait():
        with Interruptible(under_way), Interruptible(under_way):
            await asyncio.Event().wait()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("blocks", [1, 2])
async def test_an_interrupted_task_gets_the_error_and_is_not_left_cancelled(blocks):
    task = await blocked(under_way := set())
    for block in list(under_way)[:blocks]:
        block.interrupt(KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        await task
    assert (task.cancelling(), under_way) == (0, set())


async def test_a_cancel_goes_before_an_interruption():
    task = await blocked(under_way := set())
    next(iter(under_way)).interrupt(KeyError())
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_block_that_has_ended_is_not_interrupted():
    with Interruptible(set()) as block:
        pass
    block.interrupt(KeyError())
    assert asyncio.current_task().cancelling() == 0
