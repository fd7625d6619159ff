"""Short runs share blobs, and each is still erased, held and recovered alone."""

import asyncio
import itertools
import os
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.coordinator.lifecycle import archive, retention, retention_policy
from cellmesh.coordinator.lifecycle.archive_recovery import ArchiveRecovery
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, LegalHold, Retention
from cellmesh.coordinator.runs import attempt_logs, clock, keys, volumes
from cellmesh.journal.store.contract import DeletePrefix, Full, Unavailable
from tests.support.upkeep import failing, upkept

TALKS = "nodes: {say: {type: skill, skill: talk, input: {value: '${{ input }}'}}}"
A_DAY = Retention(finished_run_days=1)


@cellmesh.skill
def talk(value):
    raise (cellmesh.Transient if value == "again" else cellmesh.Rejected)(f"heard {value}")  # This is logged.


@pytest.fixture
async def mesh(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "sealed", lambda run: keys.SHARES[0] + run)  # So that all share a volume.
    async with upkept(tmp_path, skills=[talk]) as mesh:
        yield mesh


async def ended(mesh, count):
    runs = [await mesh.start(TALKS, number) for number in range(count)]
    return [(await mesh.client.wait(run)).id for run in runs]


async def whole(mesh, runs):
    """What can be read of each."""
    logs = [await attempt_logs.read_logs(mesh.storage, run) for run in runs]
    assert all(logs)
    return [await mesh.storage.journal(run) for run in runs], logs


def holders(mesh, run):
    """The files of the blob store, drafts too, that are the run's or have a member for it."""
    return [name for name, file in mesh.blobs().items() if run in name or run.encode() in file.read_bytes()]


async def redact(storage, run):
    await attempt_logs.pack(storage, run, [log.id for log in await attempt_logs.read_logs(storage, run)])
    await archive.rewrite(storage, run, lambda piece: piece.redacting(piece.seqs))


def is_only_redacted(mesh, run):
    """What is left is its new archive, and an empty pack of logs."""
    folders = sorted(name.rpartition("/")[0] for name in holders(mesh, run))
    return folders == [keys.archive_folder(run), attempt_logs.folder(run)]


def copy(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


async def pending(mesh):
    return [key for prefix in (volumes.COPIES, volumes.NOTES, keys.SEALED) for key in await mesh.keys(prefix)]


async def test_runs_share_volumes_and_are_redacted_held_and_deleted_one_by_one(mesh, monkeypatch):
    redacted, held, *others = runs = await ended(mesh, 30)
    before, calls, direct = await whole(mesh, runs), [], mesh.storage.blobs.direct
    for owner, name in (mesh.store, "commit"), (mesh.store, "get"), (direct, "swap"), (direct, "get"):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, call=call: calls.append(call) or call(*given))
    await mesh.archive()
    assert len(calls) < 1.5 * len(runs), "it no longer works in batches"
    assert len(mesh.blobs()) == 2 and await whole(mesh, runs) == before

    await redact(mesh.storage, redacted)
    assert is_only_redacted(mesh, redacted) and not await pending(mesh)
    assert await whole(mesh, runs[1:]) == (before[0][1:], before[1][1:])

    key = mesh.home.root_key("test")
    await retention_policy.place_hold(mesh.storage, key, "case", LegalHold(runs=frozenset([held]), placed=0))
    await sweep(mesh.storage, A_DAY, clock.now() + 2 * DAY)
    assert not any(holders(mesh, run) for run in (redacted, *others)) and not await pending(mesh)
    assert await whole(mesh, [held]) == (before[0][1:2], before[1][1:2])
    await retention_policy.lift_hold(mesh.storage, key, "case")
    await sweep(mesh.storage, A_DAY, clock.now() + 2 * DAY)
    assert not mesh.blobs() and not await pending(mesh) and not await mesh.keys("log/")


@pytest.mark.parametrize("work", ["archive", "redact", "sweep"])
async def test_a_crash_after_any_write_loses_no_neighbour_and_leaves_no_copy(mesh, monkeypatch, work):
    storage, direct = mesh.storage, mesh.storage.blobs.direct

    for writes in itertools.count():
        [gone] = await ended(mesh, 1)
        await asyncio.sleep(0.002)
        now, [kept] = clock.now() + DAY, await ended(mesh, 1)
        before, left, failed = await whole(mesh, [kept]), itertools.count(writes, -1), True
        if work != "archive":
            await mesh.archive()
        session = await mesh.session()
        lease = await mesh.store.grant(60)
        session.lease = lease.id
        with monkeypatch.context() as patch, suppress(Unavailable):
            for owner, name in (mesh.store, "commit"), *((direct, n) for n in ("put", "swap", "delete")):
                patch.setattr(owner, name, failing(getattr(owner, name), left))
            if work == "archive":
                await archive.Archiver(storage, session).round()
            else:
                await (redact(storage, gone) if work == "redact" else sweep(storage, A_DAY, now))
            failed = False
        await lease.revoke()
        assert await whole(mesh, [kept]) == before
        if work == "sweep":
            await sweep(storage, A_DAY, now)
            assert not holders(mesh, gone)
        else:
            await redact(storage, gone)
            assert is_only_redacted(mesh, gone)
        await mesh.archive()
        assert await whole(mesh, [kept]) == before and len(holders(mesh, kept)) == 2
        if not failed:
            break
    assert writes >= 7


@pytest.mark.parametrize("at", ["swap", "rename"])
@pytest.mark.parametrize("work", ["archive", "redact", "redact the last"])
async def test_a_slow_writer_that_is_then_killed_brings_back_nothing(mesh, monkeypatch, later, work, at):
    slow, fast, *kept = await ended(mesh, 2 if work == "redact the last" else 3)
    assert await mesh.storage.blobs.shared()
    if work != "archive":
        await mesh.archive()
    before, direct, loop = await whole(mesh, kept), mesh.storage.blobs.direct, asyncio.get_running_loop()
    swap, rename = direct.swap, os.replace
    async with connected(mesh.home, configure()) as other:

        async def overtake():
            monkeypatch.setattr(os, "replace", rename)
            for run in fast, slow:
                await redact(other, run)

        def late_rename(*given):
            asyncio.run_coroutine_threadsafe(overtake(), loop).result()
            rename(*given)

        async def fatal(*given):
            await overtake() if at == "swap" else monkeypatch.setattr(os, "replace", late_rename)
            await swap(*given)
            raise InterruptedError

        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(direct, "swap", fatal)
            await (mesh.archive() if work == "archive" else redact(mesh.storage, slow))
    assert is_only_redacted(mesh, fast) and is_only_redacted(mesh, slow)
    await mesh.archive()
    later(hours=2)
    await sweep(mesh.storage, Retention(), clock.now())
    assert await whole(mesh, kept) == before and not await pending(mesh)
    assert all([await mesh.storage.archives.volumes.read(id) async for id in other.archives.volumes.ids()])


@pytest.mark.parametrize("dies", [False, True])
async def test_a_server_that_ignores_conditions_is_put_right(mesh, monkeypatch, later, dies):
    slow, fast, kept = await ended(mesh, 3)
    await mesh.archive()
    before, direct = await whole(mesh, [kept]), mesh.storage.blobs.direct
    swap = direct.swap
    async with connected(mesh.home, configure()) as other:

        async def overtaken(name, old, new):
            monkeypatch.setattr(direct, "swap", swap)
            await redact(other, fast)
            await redact(other, slow)
            await direct.put(name, new)
            assert sum(map(bool, map(volumes.id_in, holders(mesh, fast)))) == 1
            if dies:
                raise InterruptedError
            return True

        monkeypatch.setattr(direct, "swap", overtaken)
        with suppress(InterruptedError):
            await redact(mesh.storage, slow)
    if dies:
        later(hours=2)
        await sweep(mesh.storage, Retention(), clock.now())
        assert not await pending(mesh)
    assert is_only_redacted(mesh, fast) and is_only_redacted(mesh, slow)
    assert await whole(mesh, [kept]) == before


async def test_a_redaction_reaches_a_volume_that_a_killed_archiver_had_half_written(mesh, monkeypatch):
    [run], session = await ended(mesh, 1), await mesh.session()
    assert await mesh.storage.blobs.shared()

    def killed(*_):
        raise InterruptedError(0, "killed")

    with monkeypatch.context() as patch, pytest.raises(cellmesh.StoreError, match="killed"):
        patch.setattr("os.replace", killed)
        patch.setattr("os.unlink", killed)
        await archive.Archiver(mesh.storage, session).round()
    assert "/~" in holders(mesh, run)[0]
    await redact(mesh.storage, run)
    assert is_only_redacted(mesh, run)


async def test_a_trial_write_that_is_never_deleted_names_no_run(mesh, monkeypatch):
    [run], direct = await ended(mesh, 1), mesh.storage.blobs.direct

    async def unanswered(write, name, *data):
        await write(name, *data)
        if name.startswith(volumes.FOLDER):
            raise Unavailable("no answer")

    with monkeypatch.context() as patched:
        for call in "put", "swap":
            patched.setattr(direct, call, partial(unanswered, getattr(direct, call)))
        with suppress(Unavailable):
            await mesh.archive()
        assert holders(mesh, run)
        await mesh.storage.archives.volumes.discard([run])
        with suppress(Unavailable):
            await mesh.archive()
    left = [name for name in mesh.blobs() if name.startswith(volumes.FOLDER)]
    assert left and not set(left) & set(holders(mesh, run))


async def test_a_writer_of_logs_that_loses_and_dies_leaves_no_copy(mesh, monkeypatch):
    [run] = await ended(mesh, 1)
    before, pack_all, blobs = await whole(mesh, [run]), attempt_logs.pack_all, mesh.storage.blobs
    create = blobs.create

    async def dies(*given):
        await create(*given)
        raise InterruptedError

    async def after_a_rival(*given):
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(blobs, "create", dies)
            await pack_all(*given)
        await pack_all(*given)

    monkeypatch.setattr(attempt_logs, "pack_all", after_a_rival)
    await mesh.archive()
    assert not await pending(mesh) and len(holders(mesh, run)) == 2 and await whole(mesh, [run]) == before


async def test_a_full_blob_store_does_not_fill_the_store(mesh, monkeypatch):
    runs, direct = await ended(mesh, 2), mesh.storage.blobs.direct
    assert await mesh.storage.blobs.shared()

    async def full(*_):
        raise Full("no room")

    with monkeypatch.context() as patch:
        patch.setattr(direct, "put", full)
        patch.setattr(direct, "swap", full)
        for _ in range(3):
            with pytest.raises(Full):
                await mesh.archive()
    assert len(await mesh.keys(volumes.COPIES)) == len(runs)
    await mesh.archive()
    assert len(mesh.blobs()) == 2 and not await mesh.keys(volumes.COPIES) and not await mesh.keys("journal/")


@pytest.mark.parametrize("backed_up_at", range(4))
async def test_a_store_restored_from_amid_the_archiving_gets_every_run_back(mesh, monkeypatch, backed_up_at):
    redacted, deleted, kept = await ended(mesh, 3)
    before, commit, commits = await whole(mesh, [deleted, kept]), mesh.store.commit, itertools.count(-1)
    store, backup = mesh.home.store_address, mesh.folder / "backup.db"
    assert await mesh.storage.blobs.shared()

    def backing_up(*given):
        if next(commits) == backed_up_at:
            copy(store, backup)
        return commit(*given)

    with monkeypatch.context() as patch:
        patch.setattr(mesh.store, "commit", backing_up)
        await mesh.archive()
    copy(backup, store)
    await mesh.store.commit([DeletePrefix("turn/")])
    assert not (await ArchiveRecovery(mesh.storage).run()).refused
    await mesh.archive()
    assert await whole(mesh, [deleted, kept]) == before and not await mesh.keys("journal/")
    await redact(mesh.storage, redacted)
    assert is_only_redacted(mesh, redacted) and await whole(mesh, [deleted, kept]) == before
    await sweep(mesh.storage, A_DAY, clock.now() + 2 * DAY)
    assert not mesh.blobs()


@pytest.mark.parametrize("archived", [False, True])
async def test_logs_that_were_erased_after_a_backup_stay_erased(mesh, archived):
    redacted, kept = await ended(mesh, 2)
    before, store, backup = await whole(mesh, [kept]), mesh.home.store_address, mesh.folder / "backup.db"
    assert await mesh.storage.blobs.shared()
    if archived:
        await mesh.archive()
    copy(store, backup)
    await redact(mesh.storage, redacted)
    copy(backup, store)
    assert not (await ArchiveRecovery(mesh.storage).run()).refused
    await mesh.archive()
    assert await attempt_logs.read_logs(mesh.storage, redacted) == []
    await redact(mesh.storage, redacted)
    assert is_only_redacted(mesh, redacted) and await whole(mesh, [kept]) == before


@pytest.mark.parametrize("erased", [0, 1, 2])
@pytest.mark.parametrize("backed_up", ["in the store", "in a volume", "in a pack"])
async def test_a_restore_follows_a_redaction_that_took_only_logs(mesh, backed_up, erased):
    """With none erased, it is a child of the run that was redacted."""
    twice = TALKS.replace("skill: talk,", "skill: talk, retry: {attempts: 2, backoff: 1ms},")
    run = (await mesh.run(twice, "again", correlation="customer-1")).id
    storage, store, backup = mesh.storage, mesh.home.store_address, mesh.folder / "backup.db"
    logs = await attempt_logs.read_logs(storage, run)
    assert len(logs) == 2 and await storage.blobs.shared()
    if backed_up == "in a volume":
        await mesh.archive()
    elif backed_up == "in a pack":
        await attempt_logs.pack(storage, run, ())
    copy(store, backup)
    await attempt_logs.pack(storage, run, [log.id for log in logs[:erased]])
    copy(backup, store)
    assert not (await ArchiveRecovery(storage).run()).refused
    assert await attempt_logs.read_logs(storage, run) == logs[erased:]
    assert (await mesh.client.erase(correlation="customer-1")).complete
    assert await attempt_logs.read_logs(storage, run) == [] and not await mesh.keys(volumes.COPIES)


@pytest.mark.tampers
async def test_a_damaged_volume_is_named_and_stops_no_other_deletion(mesh, caplog):
    await ended(mesh, 1)
    await mesh.archive()
    for file in (damaged := mesh.blobs()).values():
        file.write_bytes(file.read_bytes()[:-1])
    await ended(mesh, 1)
    await mesh.archive()
    await sweep(mesh.storage, A_DAY, clock.now() + 2 * DAY)
    assert mesh.blobs() == damaged and all(f"{name} has been changed" in caplog.text for name in damaged)


async def test_cells_sweep_side_by_side_and_each_part_once(tmp_path, monkeypatch, later):
    monkeypatch.setattr(retention, "repeatedly", lambda what, seconds, round_: round_())
    done, all_at_work, real = [], asyncio.Barrier(3), retention.sweep

    async def watched(*given, parts, most):
        done.extend(parts)
        if len(done) <= 3:
            await all_at_work.wait()
        return await real(*given, parts=parts, most=most)

    monkeypatch.setattr(retention, "sweep", watched)
    async with upkept(tmp_path, skills=[talk]) as mesh:
        await ended(mesh, 12)
        await mesh.archive()
        await retention_policy.publish(mesh.storage, mesh.home.root_key("test"), A_DAY)
        later(days=2)
        sessions = [await mesh.session() for _ in range(3)]
        await asyncio.gather(*(retention.keep_sweeping(mesh.storage, each) for each in sessions))
        assert sorted(done) == sorted([retention.SWEPT, *retention.SHARES])
        assert not await mesh.keys(keys.RUNS) and not mesh.blobs()
