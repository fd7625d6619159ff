"""A wait that ends between claiming a message and taking it."""

import asyncio
from datetime import UTC, datetime

import pytest

from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Delete, Put, Unavailable
from tests.support.api import document, served
from tests.support.runs import until
from tests.support.stores import keys_under

TAKE = document(take={"type": "inbox", "agent": "desk"})
GOES_ON = document(
    take={"type": "inbox", "agent": "desk"},
    ask={"type": "inbox", "link": True},
    either={"type": "join", "strategy": "any", "rest": "cancel"},
    rest={"type": "inbox", "agent": "nobody"},
    edges=[
        {"from": "take", "to": "either"},
        {"from": "ask", "to": "either"},
        {"from": "either", "to": "rest"},
    ],
)


def has(writes, kind, prefix="claim/"):
    return any(isinstance(write, kind) and write.key.startswith(prefix) for write in writes)


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        await site.local().send("desk", "paid")
        yield site


async def cancel(mesh, run):
    await mesh.cancel(run)
    assert (await mesh.wait(run)).status == "cancelled"


async def assert_the_message_is_free(site):
    async def released():
        return not await keys_under(site.storage.store, "claim/")

    await until(released)
    mesh = site.local()
    assert (await mesh.wait((await mesh.start(TAKE)).id)).output == {"take": "paid"}


@pytest.mark.parametrize("failures", [0, 2])
async def test_it_leaves_the_message_and_no_claim(site, monkeypatch, failures):
    claimed, ended = asyncio.Event(), asyncio.Event()
    mesh, commit, errors = site.local(), site.storage.store.commit, [Unavailable("no answer")] * failures

    async def slow_to_claim_and_to_release(writes, conditions=()):
        if has(writes, Delete) and errors:
            raise errors.pop()
        revision = await commit(writes, conditions)
        if has(writes, Put):
            claimed.set()
            await ended.wait()
        return revision

    monkeypatch.setattr(site.storage.store, "commit", slow_to_claim_and_to_release)
    run = (await mesh.start(TAKE)).id
    await claimed.wait()
    await cancel(mesh, run)
    ended.set()
    await assert_the_message_is_free(site)


async def test_a_claim_that_failed_cannot_land_after_its_release(site, monkeypatch):
    ended, delayed = asyncio.Event(), []
    mesh, store = site.local(), site.storage.store
    commit, get, looked = store.commit, store.get, []

    async def delaying(writes, conditions=()):
        if has(writes, Put) and not delayed:
            delayed.extend((writes, conditions))
            await ended.wait()
            raise Unavailable("no answer in time")
        return await commit(writes, conditions)

    async def noting(key):
        item = await get(key)
        if ended.is_set() and key.startswith("claim/"):
            looked.append(key)
        return item

    monkeypatch.setattr(store, "commit", delaying)
    monkeypatch.setattr(store, "get", noting)
    run = (await mesh.start(TAKE)).id
    await until(lambda: delayed)
    await cancel(mesh, run)
    ended.set()
    await until(lambda: looked)
    assert await commit(*delayed) is None
    await assert_the_message_is_free(site)


async def test_a_release_that_is_repeated_leaves_the_claim_of_the_next_run(site, monkeypatch):
    claimed, ended, theirs = asyncio.Event(), asyncio.Event(), []
    mesh, store = site.local(), site.storage.store
    commit = store.commit

    async def losing_the_answer_to_a_release(writes, conditions=()):
        revision = await commit(writes, conditions)
        if has(writes, Put):
            claimed.set()
            await ended.wait()
        elif has(writes, Delete) and not theirs:
            theirs.append(Put(writes[0].key, b"0" * 26 + b" 1"))
            await commit(theirs)
            raise Unavailable("no answer in time")
        return revision

    async def parked():
        return theirs and await store.get(keys.owner(run)) is None

    monkeypatch.setattr(store, "commit", losing_the_answer_to_a_release)
    run = (await mesh.start(GOES_ON)).id
    await claimed.wait()
    await mesh.signal(run, node="ask")
    ended.set()
    await until(parked)
    assert await keys_under(store, "claim/") == [theirs[0].key]


async def test_new_runs_whose_time_is_already_up_do_not_share_a_message(site, monkeypatch):
    mesh, commit = site.local(), site.storage.store.commit

    async def slow_to_append(writes, conditions=()):
        if has(writes, Put, "journal/"):
            await asyncio.sleep(0.1)
        return await commit(writes, conditions)

    monkeypatch.setattr(site.storage.store, "commit", slow_to_append)
    await asyncio.sleep(0.002)  # The message is then earlier than the deadline, by whole milliseconds.
    overdue = document(take={"type": "inbox", "agent": "desk", "timeout": datetime.now(UTC).isoformat()})
    started = await asyncio.gather(*(mesh.start(overdue) for _ in range(3)))
    assert [(await mesh.wait(run.id)).output for run in started].count({"take": "paid"}) == 1
