"""What every back end must do."""

import asyncio
import random
import signal
from contextlib import AsyncExitStack, aclosing

import pytest

from cellmesh.coordinator.runs.batches import Change, commit_each, get_each
from cellmesh.journal.store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_OPERATIONS,
    Created,
    Delete,
    DeletePrefix,
    Item,
    LeaseEnded,
    Modified,
    Page,
    Put,
    StoreError,
    Untouched,
    scan,
)
from tests.support.stores import Mirror, keys_under


@pytest.fixture
async def store(connect, address):
    return await connect(address)


@pytest.fixture
async def peer(connect, address):
    return await connect(address)


async def test_a_key_keeps_its_creation_revision_until_it_is_deleted(store):
    assert await store.get("a") is None
    first = await store.commit([Put("a", b"1")])
    second = await store.commit([Put("a", b"")])
    assert await store.get("a") == Item("a", b"", first, second)
    await store.commit([Delete("a")])
    assert await store.get("a") is None
    third = await store.commit([Put("a", b"\0\xff")])
    assert await store.get("a") == Item("a", b"\0\xff", third, third)
    assert 0 < first < second < third


async def test_a_commit_applies_only_if_every_condition_holds(store):
    created = await store.commit([Put("a", b"1")])
    modified = await store.commit([Put("a", b"2")])
    holding = [Created("a", created), Modified("a", modified), Created("x", 0), Modified("x", 0)]
    for wrong in [Created("a", 0), Created("a", modified), Modified("a", created), Modified("x", created)]:
        assert await store.commit([Put("b", b""), Delete("a")], [*holding, wrong]) is None
        assert await store.commit([], [wrong]) is None
    assert await keys_under(store, "") == ["a"]
    assert await store.commit([], holding) >= modified
    assert await store.commit([Put("b", b""), Delete("a")], holding) > modified
    assert await keys_under(store, "") == ["b"]


async def test_untouched_sees_writes_under_its_prefix_alone(store):
    await store.commit([Put("mail/1/a", b"")])
    since = (await store.range("mail/1/")).revision
    await store.commit([Put("mail/10/a", b""), Put("mail/1", b"")])
    assert await store.commit([Put("parked", b"")], [Untouched("mail/1/", since), Untouched("none/", 0)])
    await store.commit([Put("mail/1/z", b"")])
    assert await store.commit([Put("parked", b"")], [Untouched("mail/1/", since)]) is None
    await store.commit([Delete("mail/1/z")])
    assert await store.commit([Put("parked", b"")], [Untouched("mail/1/", since)])


async def test_awkward_keys_do_not_collide_and_come_in_byte_order(store):
    keys = [
        "r",
        "r/",
        "r/1",
        "r/1/x",
        "r/10",
        "r.1",
        "r:1",
        "r0",
        "r/é",
        "r/\uffff",
        "r/😀",
        "r/\0",
        "r/%",
        "R/",
    ]
    await store.commit([Put(key, key.encode()) for key in keys])
    for prefix in ["", *keys]:
        expected = sorted((key for key in keys if key.startswith(prefix)), key=str.encode)
        assert await keys_under(store, prefix) == expected
        for after in ["", "a", "r/1", "r/é", "z"]:
            onward = await store.range(prefix, after=after)
            back = await store.range(prefix, after=after, reverse=True)
            assert [item.key for item in onward.items] == [key for key in expected if key > after]
            assert [item.key for item in back.items] == [key for key in expected[::-1] if key < after]
    await store.commit([DeletePrefix("r/1/"), DeletePrefix("r/\0")])
    assert set(await keys_under(store, "")) == set(keys) - {"r/1/x", "r/\0"}


async def test_a_page_says_whether_there_is_more(store):
    revision = await store.commit([Put(f"k/{n}", b"") for n in range(4)])
    page = await store.range("k/", limit=3, reverse=True)
    assert ([item.key for item in page.items], page.more) == (["k/3", "k/2", "k/1"], True)
    assert page.revision == revision
    assert not (await store.range("k/", limit=4)).more


async def test_many_prefixes_are_read_together_as_if_one_by_one(store):
    await store.commit([Put(f"p/{n * 7}/{part}", b"%d" % n) for n in range(30) for part in range(n % 4)])
    prefixes = [f"p/{n}/" for n in reversed(range(200))]
    assert await store.ranges(prefixes, limit=2) == [await store.range(each, limit=2) for each in prefixes]
    assert await get_each(store, ["p/7/0", "p/7", "q"]) == [await store.get("p/7/0"), None, None]
    assert await store.ranges([]) == []


async def test_a_snapshot_goes_on_from_the_same_place_under_each_prefix(store):
    await store.commit([Put(f"{prefix}/{n}", b"") for prefix, last in ("a4", "b3") for n in range(int(last))])
    prefixes = ["b/", "c/", "a/"]
    for after in ("", "0", "2"):
        alone = [await store.range(each, after=each + after, limit=2) for each in prefixes]
        assert await store.snapshot(prefixes, after=after, limit=2) == alone


async def test_a_snapshot_has_a_key_that_keeps_moving_exactly_once(store):
    prefixes = [f"p/{n}/" for n in range(200)]  # More than etcd takes in one call.
    places = [prefixes[0] + "key", prefixes[-1] + "key"]
    await store.commit([Put(places[0], b"")])

    async def move():
        for _ in range(40):
            places.reverse()
            await store.commit([Put(places[0], b""), Delete(places[1])])

    moving, found = asyncio.create_task(move()), set()
    while not moving.done():
        pages = await store.snapshot(prefixes, after="", limit=5)
        found.add((sum(len(page.items) for page in pages), len({page.revision for page in pages})))
    await moving
    assert found == {(1, 1)}


async def test_changes_that_share_a_commit_are_judged_alone(store):
    await store.commit([Put("c/77", b"taken")])
    changes = [Change([Put(f"c/{n}", b"new")], [Created(f"c/{n}", 0)]) for n in range(120)]
    assert await commit_each(store, changes[:3], Created("c/77", 0)) == [None] * 3
    revisions = await commit_each(store, changes, Created("other", 0))
    stored = await get_each(store, [f"c/{n}" for n in range(120)])
    assert revisions == [item.modified if item.value == b"new" else None for item in stored]
    assert revisions.count(None) == 1


async def test_a_history_far_past_4_mib_is_read_in_pages(store):
    values = {f"big/{n:02}": bytes([n]) * 900_000 for n in range(20)}
    await asyncio.gather(*(store.commit([Put(key, value)]) for key, value in values.items()))
    page = await store.range("big/")
    assert page.items and page.more
    assert {item.key: item.value async for item in scan(store, "big/")} == values
    page = await store.range("big/", reverse=True)
    while page.more:
        before = await store.range("big/", after=page.items[-1].key, reverse=True)
        page = Page([*page.items, *before.items], before.revision, before.more)
    assert [item.key for item in page.items] == sorted(values, reverse=True)
    async with Mirror(store, "big/") as mirror:
        assert mirror.values == values


@pytest.mark.parametrize(
    ("writes", "cause"),
    [
        ([Put("a", b""), Delete("a")], "two writes to the key 'a'"),
        ([Put("a/b", b""), DeletePrefix("a/")], "two writes to the key 'a/b'"),
        ([Put("a", bytes(MAX_COMMIT_BYTES))], "bytes; the limit"),
        ([Put("a" * 5000, b"")], "a key of 5000 bytes"),
        ([Put(str(n), b"") for n in range(MAX_COMMIT_OPERATIONS + 1)], "101 operations"),
    ],
)
async def test_a_commit_past_a_limit_is_refused(store, writes, cause):
    with pytest.raises(StoreError, match=cause):
        await store.commit(writes)
    assert await keys_under(store, "") == []


async def test_commits_at_the_limits_pass_among_many_others(store):
    wide = [[Put(f"w/{n}/{m}", b"") for m in range(MAX_COMMIT_OPERATIONS)] for n in range(40)]
    large = [[Put(str(n), bytes(MAX_COMMIT_BYTES - 1))] for n in range(2)]
    small = [[Put(f"s/{n}", b"")] for n in range(300)]
    assert all(await asyncio.gather(*map(store.commit, small + wide + large)))
    assert len(await keys_under(store, "")) == 4302


async def test_gathered_commits_share_a_revision_and_are_judged_alone(store):
    ended = await store.grant(5)
    await ended.revoke()
    commits = [store.commit([Put(f"k/{n}", b"")], [Created("absent", n % 2)]) for n in range(40)]
    commits[4].cancel()
    late = store.commit([Put("leased", b"", ended.id), Put("beside", b"")])
    fenced = store.commit([Put("fenced", b"", ended.id)], [Created("absent", 1)])
    revisions = await asyncio.gather(*commits[5:])
    assert [revision is not None for revision in revisions] == [n % 2 == 0 for n in range(5, 40)]
    assert len(set(revisions)) < 10
    with pytest.raises(LeaseEnded):
        await late
    assert await fenced is None
    assert set(await keys_under(store, "")) - {"k/4"} == {f"k/{n}" for n in range(0, 40, 2)} - {"k/4"}


async def test_gathered_commits_act_as_if_made_one_by_one(store):
    choose = random.Random(7).choice
    keys = [f"{a}/{b}" for a in "abcd" for b in "xyz"]
    model, expected, commits = {}, [], []
    for n in range(400):
        key, guard = choose(keys), choose(keys)
        write = choose([Put(key, b"%d" % n), Put(key, b"%d" % n), Delete(key), DeletePrefix(key[:2])])
        condition, blockers = choose([(Created(guard, 0), guard), (Untouched(guard[:2], 0), guard[:2])])
        commits.append(store.commit([write], [condition]))
        expected.append(not any(name.startswith(blockers) for name in model))
        if expected[-1] and isinstance(write, Put):
            model[key] = write.value
        elif expected[-1]:
            gone = key if isinstance(write, Delete) else write.prefix
            model = {name: value for name, value in model.items() if not name.startswith(gone)}
    assert [revision is not None for revision in await asyncio.gather(*commits)] == expected
    assert {item.key: item.value async for item in scan(store, "")} == model


async def test_one_of_many_racing_swaps_wins(store, peer):
    revision = await store.commit([Put("a", b"")])
    swaps = [side.commit([Put("a", b"won")], [Modified("a", revision)]) for side in [store, peer] * 10]
    assert sum(outcome is not None for outcome in await asyncio.gather(*swaps)) == 1


@pytest.mark.parametrize("by_peer", [False, True])
async def test_a_watch_gives_everything_and_then_each_commit_whole(store, peer, by_peer):
    writer = peer if by_peer else store
    await writer.commit([Put("w/a", b"1"), Put("w/b/1", b"1"), Put("x", b"")])
    async with aclosing(store.watch("w/")) as watch:
        first = await anext(watch)
        assert first.whole and set(first.items) == {"w/a", "w/b/1"}
        await writer.commit([Put("w", b"")])
        revision = await writer.commit([Put("w/c", b"2"), Delete("w/a"), DeletePrefix("w/b/")])
        second = await anext(watch)
        assert not second.whole
        assert second.items == {"w/a": None, "w/b/1": None, "w/c": Item("w/c", b"2", revision, revision)}


async def test_hundreds_of_watches_each_see_their_own_key(store, peer):
    async with AsyncExitStack() as stack:
        mirrors = [await stack.enter_async_context(Mirror(store, f"run/{n}/")) for n in range(300)]
        await asyncio.gather(*(peer.commit([Put(f"run/{n}/end", b"%d" % n)]) for n in range(300)))
        for n, mirror in enumerate(mirrors):
            await mirror.reaches({f"run/{n}/end": b"%d" % n})


async def test_a_watcher_that_falls_far_behind_still_reaches_the_latest_state(store):
    async with aclosing(store.watch("w/")) as watch:
        await anext(watch)
        await asyncio.gather(
            *(store.commit([Put(f"w/{n}/{m}", b"") for m in range(100)]) for n in range(110))
        )
        seen = set()
        while len(seen) < 11_000:
            seen |= set((await anext(watch)).items)
        assert seen == set(await keys_under(store, "w/"))


async def test_revoking_a_lease_deletes_the_keys_still_on_it(store, peer):
    lease = await store.grant(5)
    await store.commit([Put("a", b"", lease.id), Put("b", b"", lease.id)])
    await store.commit([Put("b", b"kept")])
    async with Mirror(peer, "") as mirror:
        await lease.revoke()
        await lease.revoke()
        await mirror.reaches({"b": b"kept"})
    assert await asyncio.to_thread(lease.renew, "a", b"", 0) is None


async def test_a_renewal_swaps_its_key_and_can_be_repeated(store):
    lease = await store.grant(5)
    joined = await store.commit([Put("member", b"0", lease.id)])
    # Called on the loop's own thread: it must not need the loop.
    renewed = lease.renew("member", b"1", joined)
    assert await store.get("member") == Item("member", b"1", joined, renewed)
    assert lease.renew("member", b"1", joined) == renewed
    assert lease.renew("member", b"2", joined) is None
    await store.commit([Put("member", b"2")])
    assert lease.renew("member", b"2", renewed) is None


async def test_a_lease_lasts_while_it_is_renewed_and_then_fences_its_holder(store, peer):
    kept, dropped = await store.grant(2), await store.grant(2)
    revision = epoch = await store.commit([Put("kept", b"", kept.id), Put("owner", b"", dropped.id)])
    async with asyncio.timeout(15):
        while await peer.get("owner"):
            revision = await asyncio.to_thread(kept.renew, "kept", b"", revision)
            await asyncio.sleep(0.2)
    assert (await peer.get("kept")).modified == revision
    assert await store.commit([Put("entry", b"")], [Created("owner", epoch)]) is None
    assert await asyncio.to_thread(dropped.renew, "owner", b"", epoch) is None


async def test_closing_finishes_commits_and_ends_watches(store, peer):
    watch = store.watch("w/")
    await anext(watch)
    waiting = asyncio.ensure_future(anext(watch))
    commits = [store.commit([Put("a", b"%d" % n)]) for n in range(5)]
    await store.close()
    assert all(await asyncio.gather(*commits))
    assert (await peer.get("a")).value == b"4"
    for call in (lambda: waiting, lambda: store.get("a"), lambda: store.commit([]), lambda: store.grant(2)):
        with pytest.raises(StoreError, match="closed"):
            await call()


async def test_a_killed_writer_loses_no_acknowledged_commit_and_leaves_none_in_part(spawn, connect, address):
    writer = await spawn("append", address, "run")
    acknowledged = [await writer.stdout.readline() for _ in range(300)]
    writer.kill()
    acknowledged += (await writer.stdout.read()).splitlines(keepends=True)
    keys = await keys_under(await connect(address), "")
    first, second = ({key[:-2] for key in keys if key.endswith(end)} for end in ("/a", "/b"))
    assert first == second >= {line.decode().strip() for line in acknowledged if line.endswith(b"\n")}
    assert len(first) >= 300


async def test_processes_that_start_together_on_a_new_store_lose_no_update(spawn, connect, address):
    for counter in [await spawn("count", address, "total") for _ in range(4)]:
        assert await counter.communicate() == (b"", b"")
    assert (await (await connect(address)).get("total")).value == b"100"


async def test_a_holder_frozen_past_its_lease_wakes_up_fenced(spawn, store, address):
    async with Mirror(store, "") as mirror:
        holder = await spawn("hold", address, "owner")
        assert await holder.stdout.readline() == b"holding\n"
        holder.send_signal(signal.SIGSTOP)
        await mirror.reaches({"owner": b""})
        await mirror.reaches({})
    holder.send_signal(signal.SIGCONT)
    assert await holder.communicate(b"\n") == (b"None None\n", b"")


async def test_forking_neither_breaks_the_store_nor_makes_noise(spawn, address):
    process = await spawn("fork", address, "member")
    assert await process.communicate() == (b"True\n", b"")


async def test_a_page_that_is_read_again_follows_the_keys_that_came_and_went(connect, address):
    store, chance, present = await connect(address), random.Random(7), set()
    for _ in range(60):
        changed = {f"k/{number:02}" for number in chance.sample(range(12), 3)}
        await store.commit([Delete(key) if key in present else Put(key, b"") for key in changed])
        present ^= changed
        for after, limit in ((None, 1), (None, 5), ("k/03", 4)):
            page = await store.range("k/", after=after, limit=limit)
            rest = sorted(key for key in present if key > (after or ""))
            assert ([item.key for item in page.items], page.more) == (rest[:limit], len(rest) > limit)


async def test_each_store_has_one_place_of_its_own(connect, address, tmp_path):
    one, same, other = await connect(address), await connect(address), await connect(tmp_path / "other.db")
    assert await one.place() == await same.place() != await other.place()
