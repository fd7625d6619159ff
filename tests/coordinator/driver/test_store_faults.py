"""Whole runs on real etcd, against what a store can do to them."""

import asyncio
import itertools
import os
from collections import Counter
from contextlib import suppress

import pytest

import cellmesh
from cellmesh.cell.home import connect
from cellmesh.coordinator.runs import keys
from cellmesh.dsl.values import MAX_BYTES
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import Full, Put, Unavailable, scan
from tests.support.etcd import Etcd
from tests.support.runs import until
from tests.support.skills import echo
from tests.support.upkeep import ECHO, LARGE, WAITS, upkept

THREE_STEPS = """
nodes:
  a: {type: skill, skill: count, input: {step: a}}
  b: {type: skill, skill: count, input: {step: b}}
  c: {type: skill, skill: count, input: {step: c}}
edges: [{from: a, to: b}, {from: b, to: c}]
"""


class Unsure:
    """A real store whose every append is reported as failed: before it lands, after, or while it travels."""

    def __init__(self, store, when):
        self._store, self._when = store, when
        self.failed, self.travelling = set(), []

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def commit(self, writes, conditions=()):
        keys_put = [write.key for write in writes if isinstance(write, Put)]
        segment = next((key for key in keys_put if key.startswith("journal/")), None)
        while self.travelling:
            await self._store.commit(*self.travelling.pop())
        if segment is None or segment in self.failed:
            return await self._store.commit(writes, conditions)
        self.failed.add(segment)
        if self._when == "landed":
            await self._store.commit(writes, conditions)
        elif self._when == "travelling":
            self.travelling.append((writes, conditions))
        raise Unavailable("no answer in time")


@pytest.mark.parametrize("when", ["landed", "travelling", "lost"])
async def test_a_write_that_reports_an_error_is_neither_doubled_nor_lost(
    tmp_path, etcd_address, monkeypatch, when
):
    calls, stores, open_store = Counter(), [], connect.open_store

    @cellmesh.skill
    def count(step):
        calls[step] += 1

    async def open_unsure(*arguments):
        stores.append(Unsure(await open_store(*arguments), when))
        return stores[-1]

    monkeypatch.setattr(connect, "open_store", open_unsure)
    async with upkept(tmp_path, etcd_address, [count]) as mesh:
        run = await mesh.run(THREE_STEPS)
        assert (run.status, calls) == ("completed", {"a": 1, "b": 1, "c": 1})
        assert stores[0].failed == set(await mesh.keys("journal/"))
        assert not await mesh.entries(run.id, "takeover")
        found = await mesh.audit()
        assert (found.verdict, found.runs, found.leaves) == ("complete", 1, 2)


async def test_a_corrupt_run_is_held_alone_and_goes_on_once_mended(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address) as mesh:
        corrupt, sound = await mesh.start(WAITS), await mesh.start(WAITS.replace("desk", "other"))

        async def parked():
            return not await mesh.keys(keys.OWNERS)

        async def held():
            return (run := await mesh.client.get(corrupt)).status == "held" and run

        await until(parked)
        first = await mesh.store.get(keys.segment(corrupt, 0))
        key = await mesh.storage.run_key(corrupt)
        changed = key.decrypt(first.key, first.value).replace(b"flow", b"flaw", 1)
        await mesh.store.commit([Put(first.key, key.encrypt(first.key, changed))])
        await mesh.client.send("desk", 1), await mesh.client.send("other", 2)
        assert "entry 1 is invalid (previous)" in str(await until(held))
        assert (await mesh.finish(sound)).status == "completed"
        await mesh.store.commit([Put(first.key, first.value)])
        await mesh.client.resume(corrupt)
        assert (await mesh.finish(corrupt)).status == "completed"


async def test_a_thousand_retries_do_not_overflow_the_backoff(tmp_path):
    tries = itertools.count(1)

    @cellmesh.skill
    async def stubborn():
        if (number := next(tries)) <= 1100:
            raise cellmesh.Transient("not yet")
        return number

    document = (
        "nodes: {a: {type: skill, skill: stubborn, retry: {attempts: 1101, backoff: 1ms, max_backoff: 1ms}}}"
    )
    async with upkept(tmp_path, skills=[stubborn]) as mesh:
        assert (await mesh.run(document)).output == {"a": 1101}


async def test_a_large_result_goes_to_the_blob_store_and_one_past_the_limit_fails_its_step(etcd_mesh):
    document = "nodes: {make: {type: skill, skill: text, input: {size: '${{ input.size }}'}}}"
    assert (await etcd_mesh.run(document, {"size": 5_000_000})).output == {"make": "x" * 5_000_000}
    assert sum([len(item.value) async for item in scan(etcd_mesh.store, "")]) < 20_000
    failed = await etcd_mesh.run(document, {"size": MAX_BYTES + 1})
    assert failed.status == "failed" and "make" in failed.error and "limit" in failed.error


async def test_five_thousand_steps_ready_at_once_make_a_history_that_is_read_in_pages(
    tmp_path, etcd_address, monkeypatch
):
    monkeypatch.setattr("cellmesh.coordinator.runs.segments.TRIM_ENTRIES", 10**9)

    @cellmesh.skill
    async def same(value):
        return value

    nodes = {f"n{n}": {"type": "skill", "skill": "same", "input": {"value": n}} for n in range(5000)}
    async with upkept(tmp_path, etcd_address, [same]) as mesh:
        run = await mesh.client.start({"cellmesh": 1, "metadata": {"name": "wide"}, "nodes": nodes})
        assert (await mesh.finish(run.id)).output == {f"n{n}": n for n in range(5000)}
        assert sum([len(item.value) async for item in scan(mesh.store, keys.journal(run.id))]) > 4 * 2**20
        before = await mesh.storage.journal(run.id)
        await mesh.archive()
        assert not await mesh.keys("journal/") and await mesh.storage.journal(run.id) == before


async def test_a_full_store_refuses_new_starts_and_loses_nothing(tmp_path):
    reached, release = asyncio.Event(), asyncio.Event()

    @cellmesh.skill
    async def pause():
        reached.set()
        await release.wait()
        return "done"

    with Etcd(tmp_path / "etcd", flags=["--quota-backend-bytes=4000000"]) as etcd:
        async with upkept(tmp_path, etcd.address, [pause, echo]) as mesh:
            accepted = await mesh.start("nodes: {a: {type: skill, skill: pause}}")
            await reached.wait()
            with suppress(Full):
                for number in itertools.count():
                    await mesh.store.commit([Put(f"filler/{number}", os.urandom(200_000))])
            await until(lambda: "NOSPACE" in etcd.control("alarm", "list"))
            release.set()
            with pytest.raises(Exception, match="space quota is used up"):
                await mesh.start(ECHO, {"value": 1})
            assert not (await mesh.client.get(accepted)).status.final

            etcd.control("del", "--prefix", "cellmesh/filler/")
            etcd.control("compact", "--physical", str(etcd.status()["header"]["revision"]))
            etcd.control("defrag")
            etcd.control("alarm", "disarm")
            assert (await mesh.finish(accepted)).output == {"a": "done"}
            await mesh.echo()
            found = await mesh.audit()
            assert (found.verdict, found.runs) == ("complete", 2)


async def test_a_full_blob_store_refuses_new_starts_and_delays_accepted_runs(mesh, monkeypatch):
    refused = []

    async def full(self, name, data):
        refused.append(name)
        raise Full("the blob folder failed: No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(FolderBlobs, "put", full)
        with pytest.raises(Exception, match="No space left"):
            await mesh.start(ECHO, {"value": LARGE})
        refused.clear()
        accepted = await mesh.start("nodes: {make: {type: skill, skill: text, input: {size: 50000}}}")
        await until(lambda: len(refused) > 1)
    assert (await mesh.finish(accepted)).output == {"make": "x" * 50_000}
    assert len((await mesh.client.runs()).runs) == 1
