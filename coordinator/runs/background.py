"""What the background jobs of a mesh have in common: rounds that outlast failures, and taking turns."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from cellmesh.coordinator.runs.session import CellSession
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import Condition, Created, Delete, LeaseEnded, Put, Store, StoreError

TICK_SECONDS = 0.5
PATIENT_ROUNDS = 2
MAX_SKIPPED_ROUNDS = 60
POLLED_ROUNDS = 3
SCAN_SECONDS = 30.0
"""Between the reads that back a watch up."""

log = logging.getLogger("cellmesh")


async def repeatedly(what: str, seconds: float, round_: Callable[[], Awaitable[object]]) -> None:
    """Until cancelled. A round that fails leaves its work for the next, and each cause is logged once."""
    told = None
    while True:
        try:
            await round_()
            told = None
        except (StoreError, Malformed, Untrusted) as error:
            if str(error) != told:
                told = str(error)
                log.warning("%s is put off: %s", what, told)
        await until_next_poll(seconds)


async def exhaust(portion: Callable[[], Awaitable[object]]) -> None:
    """Jobs work in portions, and say whether more is waiting. A serving cell does one after another."""
    while await portion():
        pass


async def until_next_poll(seconds: float) -> None:
    """Sleep to the nearest tick. A process then wakes once for all of its polls, whose reads share a call."""
    if seconds >= TICK_SECONDS:
        now = asyncio.get_running_loop().time()
        seconds = round((now + seconds) / TICK_SECONDS) * TICK_SECONDS - now
    await asyncio.sleep(seconds)


def watched(
    store: Store,
    queue: str,
    round_: Callable[[], Awaitable[object]],
    first_waiting: Callable[[], Awaitable[object | None]] | None = None,
) -> Callable[[], Awaitable[None]]:
    """A round that waits on a watch while there is no key under `queue`, and no other work is waiting.

    After each change it is polled for some rounds, since a watch would wake every cell for every item.
    """
    rounds = 0

    async def is_idle() -> bool:
        return not (await first_waiting() if first_waiting else (await store.range(queue, limit=1)).items)

    async def watched_round() -> None:
        nonlocal rounds
        if (rounds := rounds + 1) > POLLED_ROUNDS:
            rounds = 0
            if await is_idle() and not await _is_changed(store, queue):
                rounds = POLLED_ROUNDS
        await round_()

    return watched_round


async def _is_changed(store: Store, empty: str) -> bool:
    """Whether a key comes under the prefix before the next scan."""
    try:
        async with asyncio.timeout(SCAN_SECONDS), aclosing(store.watch(empty)) as watch:
            while not (await anext(watch)).items:
                pass
    except TimeoutError:
        return False
    await until_next_poll(TICK_SECONDS)  # Whoever wrote it has more urgent work.
    return True


def led(
    session: CellSession,
    job: str,
    first_waiting: Callable[[], Awaitable[object | None]],
    round_: Callable[[], Awaitable[object]],
) -> Callable[[], Awaitable[None]]:
    """A round that one cell of the mesh makes, since each further one would only split its batches.

    The others join in while the same work stays first in line: the leader is behind, gone, or unfit for it.
    They also make a round now and then, since a stream of new work can hide what the leader leaves.
    """
    seen, rounds, skipped = None, 0, 0

    async def led_round() -> None:
        nonlocal seen, rounds, skipped
        if not session.leads(job):
            before, seen = seen, await first_waiting()
            rounds = rounds + 1 if seen is not None and seen == before else 0
            if rounds < PATIENT_ROUNDS and (skipped := skipped + 1) < MAX_SKIPPED_ROUNDS:
                return
        skipped = 0
        await round_()

    return led_round


def turn_key(name: str) -> str:
    return f"turn/{name}"


@asynccontextmanager
async def turn(store: Store, name: str, lease: int) -> AsyncIterator[Condition | None]:
    """Gives a condition that holds while the turn is ours. None if it is another's, or our lease ended."""
    key, mine = turn_key(name), str(lease).encode()
    since = None
    with suppress(LeaseEnded):  # The cell is about to learn of it, and join again.
        since = await store.commit([Put(key, mine, lease)], [Created(key, 0)])
    if since is None and (held := await store.get(key)) is not None and held.value == mine:
        since = held.created  # An earlier round could not give it back.
    if since is None:
        yield None
        return
    ours = Created(key, since)
    try:
        yield ours
    finally:
        with suppress(StoreError):
            await store.commit([Delete(key)], [ours])
