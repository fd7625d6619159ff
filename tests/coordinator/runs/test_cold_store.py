"""With cold records beneath it, the store keeps its contract: it is compared with a dictionary."""

import asyncio
import random
from contextlib import aclosing, suppress

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.coordinator.runs.cold import history, mover, store, tier, trees
from cellmesh.coordinator.runs.cold.store import TieredStore
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.blobs import DraftDeleted
from cellmesh.journal.store.contract import (
    Created,
    Delete,
    DeletePrefix,
    Modified,
    Put,
    Unavailable,
    Untouched,
    scan,
)
from tests.support.cold import in_blocks

KINDS = ("run/", "archived/", "ix/", "taker/", "placed/")


class Blobs:
    """In memory, so that thousands of tiny blocks are quick. Each call lets other tasks run."""

    address = "memory"

    def __init__(self):
        self.data, self.reads = {}, 0

    async def put(self, name, data):
        await asyncio.sleep(0)
        self.data[name] = data

    async def get(self, name):
        await asyncio.sleep(0)
        self.reads += name.startswith("cold/")
        return self.data.get(name)

    async def delete(self, name):
        self.data.pop(name, None)

    async def inode(self, folder):
        return None

    async def names(self, folder):
        for name in [name for name in self.data if name.startswith(f"{folder}/")]:
            yield name


class Dying:
    """A store or blob store whose process dies at one of its writes, before or after that lands."""

    def __init__(self, real, life):
        self._real, self._life = real, life

    def __getattr__(self, name):
        call = getattr(self._real, name)

        async def write(*arguments):
            self._life[0] -= 1
            if self._life[0] < 0:
                raise Unavailable("it has died")
            result = await call(*arguments)
            self._life[0] -= 1
            if self._life[0] < 0:
                raise Unavailable("it has died")
            return result

        return write if name in ("commit", "put", "delete") else call


class World:
    def __init__(self, hot, seed):
        self.hot, self.blobs, self.random = hot, Blobs(), random.Random(seed)
        self.store, self.model, self.runs = self.process(), {}, []

    def process(self, life=None):
        hot, blobs = (each if life is None else Dying(each, life) for each in (self.hot, self.blobs))
        return TieredStore(hot, MeshBlobs(hot, blobs))

    async def commit(self, writes, conditions=(), through=None):
        revision = await (through or self.store).commit(writes, conditions)
        for write in writes if revision else ():
            if isinstance(write, Put):
                self.model[write.key] = write.value
            elif isinstance(write, Delete):
                self.model.pop(write.key, None)
            else:
                self.model = {k: v for k, v in self.model.items() if not k.startswith(write.prefix)}
        return revision

    async def finish(self, count):
        def writes():
            self.runs.append(run := run_id(len(self.runs), self.random.randbytes(10)))
            label = f"ix/{self.random.randbytes(8).hex()}/"
            summary = Summary(
                format=2, id=run, workflow="w", status=Status.COMPLETED, started=0, ended=1, indexes=(label,)
            )
            summary = replace(summary, caller="shop")
            records = (Put(key(run), self.random.randbytes(40)) for key in (keys.archived, keys.placed))
            return [*summaries.writes(None, summary), *records]

        await asyncio.gather(*(self.commit(writes()) for _ in range(count)))

    async def change(self, through):
        """One change to a run, which must be refused on any condition but the right one."""
        run = self.random.choice([run for run in self.runs if keys.summary(run) in self.model])
        value = self.random.randbytes(8)
        key = self.random.choice([keys.archived(run), keys.placed(run), keys.takers(run) + value.hex()[0]])
        item, takers = await through.get(key), await through.range(keys.takers(run))
        assert (item and item.value) == self.model.get(key)
        assert [each.key for each in takers.items] == self.under(keys.takers(run))
        wrong = [Modified(key, 0), Created(key, 0)] if item else [Modified(key, 1)]
        for condition in [*wrong, *([Untouched(keys.takers(run), 0)] if takers.items else [])]:
            assert not await self.commit([Put(key, b"wrong")], [condition], through)
        right = [Modified(key, item.modified if item else 0), Created(key, item.created if item else 0)]
        right.append(Untouched(keys.takers(run), takers.revision if takers.items else 0))
        removal = summaries.erase(summaries.decode(self.model[keys.summary(run)]))
        removal += [Delete(keys.archived(run)), Delete(keys.placed(run))]
        choices = [[Put(key, value)]] * 3 + [[DeletePrefix(keys.takers(run))], removal]
        assert await self.commit(self.random.choice(choices), right, through)

    def under(self, prefix):
        return sorted(key for key in self.model if key.startswith(prefix))

    async def check_a_page(self, through):
        prefix, limit, reverse = (
            self.random.choice(KINDS),
            self.random.randint(1, 30),
            self.random.random() < 0.3,
        )
        expected = self.under(prefix)[:: -1 if reverse else 1]
        skipped = self.random.randint(0, len(expected))
        after, expected = expected[skipped - 1] if skipped else None, expected[skipped:]
        page = await through.range(prefix, after=after, limit=limit, reverse=reverse)
        assert [(item.key, item.value) for item in page.items] == [
            (k, self.model[k]) for k in expected[:limit]
        ]
        assert page.more or len(expected) <= limit
        [first] = await through.ranges([prefix], limit=limit)
        assert [item.key for item in first.items] == self.under(prefix)[:limit]

    async def check_all(self):
        found = [item async for item in scan(self.process(), "") if item.key.startswith(KINDS)]
        assert [(item.key, item.value) for item in found] == sorted(self.model.items())

    async def check_settled(self):
        """Every run has left the store, and the blocks hold what the dictionary does and no more."""
        while await self.store.mover.move(0, 1):
            pass
        await self.store.mover.purge()
        await self.check_all()
        assert [item.key async for item in scan(self.hot, "")] == [tier.ROOT, history.STEP, "probe"]
        entries = await in_blocks(self.store, self.blobs)
        assert {(e.key, e.value) for e in entries if e.key.startswith(KINDS)} == set(self.model.items())


@pytest.fixture
async def world(request, tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(trees, "CHILDREN", 4)
    monkeypatch.setattr(trees, "CACHED_BLOCKS", 8)
    monkeypatch.setattr(tier, "FIRST_LAYER_KEYS", 30)
    monkeypatch.setattr(tier, "GROWTH", 2)
    monkeypatch.setattr(mover, "KEYS_PER_COMMIT", 4)
    hot = await open_store(str(tmp_path / "store.db"))
    yield World(hot, getattr(request, "param", 0))
    await hot.close()


@pytest.mark.parametrize("world", [1], indirect=True)
async def test_readers_and_writers_notice_nothing_of_two_movers_that_keep_dying(world):
    async def keep_moving(dice):
        while not done:
            await asyncio.sleep(0.001)
            with suppress(Unavailable):
                dying = world.process([dice.randint(1, 250)]).mover
                await dying.move(dice.randint(0, 5), dice.randint(2, 8))
                await (dying.purge if dice.random() < 0.3 else dying.flush)()

    done, other = False, world.process()
    movers = [asyncio.create_task(keep_moving(random.Random(world.random.random()))) for _ in range(2)]
    try:
        for _ in range(12):
            await world.finish(5)
            for _ in range(5):
                await world.change(world.random.choice([world.store, other]))
                await world.check_a_page(other)
    finally:
        done = True
        await asyncio.gather(*movers)
    assert (await world.store.cold.current()).root.records
    await world.check_all()
    await world.check_settled()


async def test_a_death_at_any_write_of_a_move_loses_and_doubles_nothing(world, monkeypatch):
    monkeypatch.setattr(trees, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(tier, "FIRST_LAYER_KEYS", 1000)
    await world.finish(1)
    await world.store.mover.move(0, 1)
    for writes in range(100):
        await world.commit(
            [Put(keys.archived(world.runs[0]), b"%d" % writes), Delete(keys.placed(world.runs[-1]))]
        )
        await world.finish(1)
        life = [writes]
        with suppress(Unavailable):
            await (dying := world.process(life).mover).flush()
            await dying.move(0, 1)
        await world.check_all()
        await world.store.mover.flush()
        await world.store.mover.move(0, 1)
        if life[0] >= 0:
            break
    assert 20 < writes < 99
    await world.check_settled()


async def test_a_lookup_and_a_page_read_few_of_the_blocks(world, monkeypatch):
    monkeypatch.setattr(trees, "CHILDREN", 32)
    monkeypatch.setattr(tier, "FIRST_LAYER_KEYS", 200)
    monkeypatch.setattr(tier, "GROWTH", 4)
    await world.finish(600)
    assert [await world.store.mover.move(0, 100) for _ in range(7)] == [100] * 6 + [0]
    await world.store.mover.purge()
    assert len(world.blobs.data) > 200 and len(world.store.cold.known.root.layers) == 3
    summary = summaries.decode(world.model[keys.summary(world.runs[300])])
    for prefix, count in (keys.summary(summary.id), 1), (summary.indexes[0], 1), ("ix/", 20), ("run/", 20):
        world.blobs.reads = 0
        assert len((await world.process().range(prefix, limit=20)).items) == count
        assert world.blobs.reads <= 12


async def test_more_keys_than_a_commit_holds_are_deleted_and_do_not_pile_up(world, monkeypatch):
    monkeypatch.setattr(store, "FLUSH_KEYS", 1)
    await world.finish(1)
    takers, record = keys.takers(world.runs[0]), await world.store.get(keys.archived(world.runs[0]))
    for first in range(0, 250, 50):
        await world.commit([Put(f"{takers}{number}", b"") for number in range(first, first + 50)])
    await world.store.mover.move(0, 1)
    async with aclosing(world.store.watch(takers)) as watch:
        assert len((await anext(watch)).items) == 250
        assert await world.commit([DeletePrefix(takers)], [Modified(record.key, record.modified)])
        assert set((await anext(watch)).items.values()) == {None}
    assert not (await world.hot.range(takers)).items
    await world.check_settled()


async def test_deleting_a_cold_run_reads_nothing_again_and_heeds_what_changed_meanwhile(world, monkeypatch):
    await world.finish(40)
    await world.store.mover.move(0, 40)
    *items, changed = [item async for item in scan(world.store, keys.RUNS)]
    other, takers = world.process(), keys.takers(items[0].key.removeprefix(keys.RUNS))
    await world.commit([Put(changed.key, changed.value + b" "), Put(takers + "late", b"")], through=other)

    def delete(item):
        writes = summaries.erase(summary := summaries.decode(item.value))
        writes += [Delete(keys.archived(summary.id)), Delete(keys.placed(summary.id))]
        return world.commit(writes, [Modified(item.key, item.modified)])

    assert await delete(items[0]) and not await delete(changed) and not await delete(items[0])
    reads, ranges = [], world.hot.ranges
    monkeypatch.setattr(world.hot, "ranges", lambda some, **more: reads.extend(some) or ranges(some, **more))
    assert all([await delete(item) for item in items[1:]]) and not reads
    await world.store.mover.flush()
    assert len(reads) < len(items)
    left = [item async for item in scan(world.store, "") if item.key.startswith(history.REMOVED)]
    assert [summaries.decode(item.value).caller for item in left] == ["shop"] * len(items)
    await world.check_settled()


@pytest.mark.parametrize("at", ["block", "root", "draft"])
async def test_a_purge_that_another_overtakes_still_ends(world, monkeypatch, at):
    await world.finish(2)
    await world.store.mover.move(0, 2)
    await world.commit([Put(keys.archived(world.runs[0]), b"erased")])
    put = world.blobs.put

    async def overtaken(name, data):
        await put(name, data)
        if ("/roots/" in name) == (at == "root") and world.blobs.put is overtaken:
            monkeypatch.setattr(world.blobs, "put", put)
            if at == "draft":
                raise DraftDeleted(name)
            await world.process().mover.purge()

    monkeypatch.setattr(world.blobs, "put", overtaken)
    await world.store.mover.purge()
    await world.check_settled()


async def test_what_a_killed_mover_writes_after_a_purge_cannot_be_read(world, monkeypatch):
    monkeypatch.setattr(trees, "BLOCK_BYTES", 100_000)
    await world.finish(1)
    put, late = world.blobs.put, {}

    async def fatal(name, data):
        if name.startswith("cold/"):
            late[name] = data
            raise InterruptedError
        await put(name, data)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(world.blobs, "put", fatal)
        await world.store.mover.move(0, 1)
    await world.check_settled()
    root, [(name, data)] = world.store.cold.known.root, late.items()
    for key in (
        root.secret,
        *[ref.key for top in root.tops async for ref in world.store.cold.trees(root).refs(top)],
    ):
        with pytest.raises(Malformed):
            Cipher(key).decrypt(name, data)


async def test_replaced_blocks_stay_for_a_day(world, later):
    async def a_round(**span):
        await world.finish(3)
        await world.store.mover.move(0, 3)
        await history.tidy(world.store.cold)
        later(**span)
        return world.store.cold.known.root

    roots = [await a_round(hours=10) for _ in range(5)]
    kept = [not await history.missing(world.process().cold, root) for root in roots]
    assert kept == [False, True, True, True, True]
    await world.check_all()
