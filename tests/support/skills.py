"""Skills that many tests use."""

import asyncio

import cellmesh


@cellmesh.skill
def echo(value=None):
    return value


@cellmesh.skill
async def slow(seconds, value=None):
    await asyncio.sleep(seconds)
    return value


@cellmesh.skill
async def hang():
    await asyncio.Event().wait()


@cellmesh.skill
def fail(when=True, value=None):
    if when:
        raise ValueError("it broke")
    return value


COMMON = [echo, slow, hang, fail]
