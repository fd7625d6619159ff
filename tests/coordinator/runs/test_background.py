"""One cell makes a background job's rounds, and the others stand by."""

import asyncio
from types import SimpleNamespace

import pytest

from cellmesh.coordinator.runs import background
from cellmesh.coordinator.runs.background import POLLED_ROUNDS, led, turn, watched
from cellmesh.journal.store.contract import Put


@pytest.mark.parametrize(
    ("leads", "first_in_line", "worked"),
    [
        (True, "abc", [0, 1, 2]),
        (False, "aabbcc", []),
        (False, [None] * 4, []),
        (False, "aaaabbb", [2, 3, 6]),
        pytest.param(False, range(130), [59, 119], id="new work hides what the leader leaves"),
    ],
)
async def test_other_cells_join_in_only_while_work_is_left_waiting(leads, first_in_line, worked):
    rounds = []

    async def first_waiting():
        return first_in_line[at]

    async def work():
        rounds.append(at)

    round_ = led(SimpleNamespace(leads=lambda job: leads), "job", first_waiting, work)
    for at in range(len(first_in_line)):  # noqa: B007
        await round_()
    assert rounds == worked


@pytest.mark.parametrize("work", ["none", "queued", "elsewhere"])
async def test_a_round_waits_on_a_watch_only_while_it_has_no_work(mesh, monkeypatch, work):
    monkeypatch.setattr(background, "TICK_SECONDS", 0.01)
    rounds, watching, watch = [], asyncio.Event(), mesh.store.watch
    monkeypatch.setattr(mesh.store, "watch", lambda prefix: watching.set() or watch(prefix))

    async def count():
        rounds.append(len(rounds))

    async def keep_on():
        for _ in range(2 * POLLED_ROUNDS + 1):
            await round_()

    if work == "queued":
        await mesh.store.commit([Put("queue/item", b"")])
    elsewhere = (lambda: asyncio.sleep(0, "work")) if work == "elsewhere" else None
    round_ = watched(mesh.store, "queue/", count, elsewhere)
    going = asyncio.create_task(keep_on())
    if work == "none":
        await watching.wait()
        assert len(rounds) == POLLED_ROUNDS
        monkeypatch.setattr(mesh.store, "watch", None)
        await mesh.store.commit([Put("queue/item", b"")])
    await going
    assert (len(rounds), watching.is_set()) == (2 * POLLED_ROUNDS + 1, work == "none")


async def test_a_lease_that_has_ended_gets_no_turn(mesh):
    lease = await mesh.store.grant(60)
    async with turn(mesh.store, "job", lease.id) as ours:
        assert ours is not None
    await lease.revoke()
    async with turn(mesh.store, "job", lease.id) as ours:
        assert ours is None
