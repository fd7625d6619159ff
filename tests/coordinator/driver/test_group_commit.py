"""Runs that are ready together, on real etcd."""

import asyncio
import gc
import weakref
from collections import Counter

import pytest

import cellmesh
from cellmesh.cell.home import connect
from cellmesh.coordinator.runs import keys
from cellmesh.journal import signatures
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.store.contract import Delete, Unavailable
from tests.journal import second_checker
from tests.support.runs import until
from tests.support.upkeep import upkept

RUNS = 5
DOCUMENT = """
nodes:
  a: {type: skill, skill: meet}
  b: {type: skill, skill: meet}
edges: [{from: a, to: b}]
"""


class Meeting:
    """The first steps of all runs end at once. `meddle` stands in for their shared transaction."""

    def __init__(self, monkeypatch, meddle):
        self.calls, self.shared, everyone = Counter(), [], asyncio.Event()
        open_store, self._meddle = connect.open_store, meddle

        @cellmesh.skill
        async def meet():
            context = cellmesh.context()
            self.calls[context.run, context.node] += 1
            if len(self.calls) == RUNS:
                everyone.set()
            await everyone.wait()

        async def opened(*arguments):
            self._store = await open_store(*arguments)
            return self

        self.skill = meet
        monkeypatch.setattr(connect, "open_store", opened)

    def __getattr__(self, name):
        return getattr(self._store, name)

    def commit(self, writes, conditions=()):
        runs = [
            write.key.split("/")[1] for write in writes if getattr(write, "key", "").startswith("journal/")
        ]
        if len(runs) < 2 or self.shared:
            return self._store.commit(writes, conditions)
        self.shared = runs
        return self._meddle(self._store, runs, writes, conditions)


async def plain(store, runs, writes, conditions):
    return await store.commit(writes, conditions)


async def lost(store, runs, writes, conditions):
    raise Unavailable("no answer in time")


async def unanswered(store, runs, writes, conditions):
    await store.commit(writes, conditions)
    raise Unavailable("no answer in time")


def cut_short(store, runs, writes, conditions):
    raise MemoryError


@pytest.mark.parametrize("meddle", [plain, lost, unanswered, cut_short])
async def test_runs_share_a_signature_and_a_transaction_and_each_verifies_alone(
    tmp_path, etcd_address, monkeypatch, meddle
):
    meeting = Meeting(monkeypatch, meddle)
    async with upkept(tmp_path, etcd_address, [meeting.skill]) as mesh:
        runs = [await mesh.start(DOCUMENT) for _ in range(RUNS)]
        assert {(await mesh.finish(run)).status for run in runs} == {"completed"}
        assert meeting.calls == {(run, node): 1 for run in runs for node in "ab"}
        journals = [await mesh.storage.journal(run) for run in meeting.shared]
        assert len({journal.entries[3][1][:SIGNATURE_SIZE] for journal in journals}) == 1 < len(journals)
        root = (tmp_path / "home" / "root.pub").read_text()
        for run in meeting.shared:
            assert not await mesh.entries(run, "takeover")
            assert second_checker.check(await mesh.client.export(run), root) == "complete"


async def test_a_run_that_has_lost_its_owner_is_refused_alone(tmp_path, etcd_address, monkeypatch):
    async def disowned(store, runs, writes, conditions):
        await store.commit([Delete(keys.owner(runs[0]))])
        return await store.commit(writes, conditions)

    meeting = Meeting(monkeypatch, disowned)
    async with upkept(tmp_path, etcd_address, [meeting.skill]) as mesh:
        runs = [await mesh.start(DOCUMENT) for _ in range(RUNS)]
        refused = (await until(lambda: meeting.shared))[0]
        for run in set(runs) - {refused}:
            assert (await mesh.finish(run)).status == "completed"
            assert not await mesh.entries(run, "takeover")
        await mesh.client.resume(refused)
        assert (await mesh.finish(refused)).status == "completed"
        assert [entry.seq for entry in await mesh.entries(refused, "takeover")] == [3]
        assert set(meeting.calls.values()) == {1}


async def test_each_run_signs_for_itself_if_its_group_could_not(tmp_path, monkeypatch):
    sign, groups = signatures.sign, []

    def only_alone(key, commits):
        if len(commits) > 1:
            groups.append(commits)
            raise MemoryError
        return sign(key, commits)

    monkeypatch.setattr(signatures, "sign", only_alone)
    async with upkept(tmp_path, skills=[Meeting(monkeypatch, plain).skill]) as mesh:
        runs = [await mesh.start(DOCUMENT) for _ in range(RUNS)]
        assert {(await mesh.finish(run)).status for run in runs} == {"completed"}
        assert groups


async def test_a_commit_that_failed_is_not_kept_in_memory(tmp_path, monkeypatch):
    errors = []

    async def disowned_and_lost(store, runs, writes, conditions):
        await store.commit([Delete(keys.owner(runs[0]))])
        errors.append(weakref.ref(error := Unavailable("no answer in time")))
        raise error

    meeting = Meeting(monkeypatch, disowned_and_lost)
    async with upkept(tmp_path, skills=[meeting.skill]) as mesh:
        runs = [await mesh.start(DOCUMENT) for _ in range(RUNS)]
        refused = (await until(lambda: meeting.shared))[0]
        for run in set(runs) - {refused}:
            await mesh.finish(run)
    gc.collect()
    assert [error() for error in errors] == [None]


async def test_a_freed_slot_is_given_out_in_the_commit_of_the_result(tmp_path):
    @cellmesh.skill
    def double(x):
        return 2 * x

    document = """
    nodes:
      each:
        type: parallel
        over: input.items
        body: {nodes: {one: {type: skill, skill: double, input: {x: "${{ item }}"}}}}
    """
    async with upkept(tmp_path, skills=[double], slots=1) as mesh:
        run = await mesh.start(document, {"items": list(range(10))})
        assert (await mesh.client.wait(run)).status == "completed"
        assert len(await mesh.keys(keys.journal(run))) == 11
