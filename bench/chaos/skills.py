"""Loaded by each cell, in the run's folder. It writes down every effect."""

import asyncio
import json
import os
import time

import cellmesh

STEP_SECONDS = 0.25
"""Long enough for most faults to meet some steps in flight."""

_effects = os.open("effects.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _begin() -> int:
    """One write, so that neither a kill nor another cell can tear the line."""
    now, step = time.time_ns() // 1_000_000, cellmesh.context()
    line = {"key": step.effect_key, "attempt": step.attempt, "cell": step.cell, "time": now}
    os.write(_effects, json.dumps(line).encode() + b"\n")
    return step.attempt


@cellmesh.skill
async def add(value: int, more: int) -> int:
    _begin()
    await asyncio.sleep(STEP_SECONDS)
    return value + more


@cellmesh.skill
def add_on_a_thread(value: int, more: int) -> int:
    _begin()
    time.sleep(STEP_SECONDS)
    return value + more


@cellmesh.skill
async def add_at_the_second_try(value: int, more: int) -> int:
    if _begin() == 1:
        raise cellmesh.Transient("not yet")
    return value + more
