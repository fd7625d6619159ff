"""Loaded by each worker, whose clock is the machine's. It writes down every effect."""

import asyncio
import json
import os
import time
from random import Random

import cellmesh

STEP_SECONDS = 0.25
"""Long enough for most faults to meet some steps in flight."""
CARGO_BYTES = 18_000
"""In hexadecimal that is too large for a commit, and goes to the blob store."""

_effects = os.open(os.environ["CHAOS_EFFECTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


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


def _cargo(value: int) -> str:
    return Random(value).randbytes(CARGO_BYTES).hex()


@cellmesh.skill
def make_text(value: int) -> str:
    _begin()
    return _cargo(value)


@cellmesh.skill
def write_file(text: str) -> cellmesh.File:
    _begin()
    file = cellmesh.File.create("cargo.txt")
    file.path.write_text(text)
    return file


@cellmesh.skill
def read_file(file: cellmesh.File, value: int, more: int) -> int | None:
    _begin()
    return value + more if file.path.read_text() == _cargo(value) else None
