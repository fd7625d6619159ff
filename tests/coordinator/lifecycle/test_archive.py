import asyncio
import itertools
import logging

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.lifecycle.archive import Archiver
from cellmesh.coordinator.lifecycle.retention import forget_strangers
from cellmesh.coordinator.lifecycle.retention_policy import DAY
from cellmesh.coordinator.runs import clock, keys, volumes
from cellmesh.coordinator.runs.loading import load
from cellmesh.journal.store.contract import Put, StoreError, Unavailable, scan
from tests.support.journals import unpacked
from tests.support.runs import until
from tests.support.s3 import S3
from tests.support.upkeep import LARGE, WAITS, failing, upkept


def without_payloads(journal):
    return journal.redacting(range(len(journal.entries)))


async def test_a_finished_run_leaves_under_a_kilobyte_in_etcd_and_reads_as_before(etcd_mesh):
    mesh = etcd_mesh
    run, waiting = await mesh.echo(LARGE, key="once"), await mesh.start(WAITS)
    await mesh.checkpoint()
    before = await mesh.client.export(run), await mesh.entries(run), await mesh.client.get(run)
    await mesh.archive()

    assert (await mesh.client.export(run), await mesh.entries(run), await mesh.client.get(run)) == before
    assert (await load(mesh.storage, run, None)).head.sealed
    assert not await mesh.keys(keys.journal(run))
    assert await mesh.keys(keys.journal(waiting))
    assert [name.split("/")[0] for name in mesh.blobs()] == ["archive"]
    left = [item async for item in scan(mesh.store, "") if run in item.key or item.key.startswith("key/")]
    assert sum(len(item.key) + len(item.value) for item in left) < 1000


async def test_runs_are_archived_and_redacted_on_s3(tmp_path, etcd_address, monkeypatch):
    with S3(tmp_path / "s3") as s3:
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        async with upkept(tmp_path, etcd_address, blobs=f"{s3.address}/mesh") as mesh:
            # A new server can take longer over its first volume than a start waits.
            await mesh.storage.blobs.put("first", b"blob")
            run = await mesh.echo(LARGE)
            assert [name async for name in mesh.storage.blobs.names(keys.blob_folder(run))]
            await mesh.archive()
            assert not await mesh.keys("journal/") and not mesh.blobs()
            assert not [name async for name in mesh.storage.blobs.names(keys.blob_folder(run))]
            assert (await mesh.finish(run)).output == {"say": LARGE}
            await archive.rewrite(mesh.storage, run, without_payloads)
            assert b"secret secret" not in unpacked(await mesh.client.export(run))


async def test_a_short_run_takes_its_large_value_into_the_volume(mesh):
    run = await mesh.echo(LARGE[:40_000])
    before, [spilled] = await mesh.storage.journal(run), mesh.blobs()
    await mesh.archive()
    [name] = mesh.blobs()
    assert spilled.startswith("runs/") and volumes.id_in(name) and await mesh.storage.journal(run) == before


async def test_a_reader_that_is_half_way_through_gets_every_entry_once(mesh):
    run = await mesh.echo(LARGE)
    whole = await mesh.storage.journal(run)
    pieces = mesh.storage.pieces(run)
    first = await anext(pieces)
    assert len(first.entries) < len(whole.entries)
    await mesh.archive()
    read = [first, *[piece async for piece in pieces]]
    assert [signed for piece in read for signed in piece.entries] == whole.entries
    assert {address for piece in read for address in piece.objects} == set(whole.objects)


@pytest.mark.parametrize("landed", [False, True])
async def test_an_archiver_may_fail_at_any_write(mesh, monkeypatch, landed):
    for writes in itertools.count():
        run = await mesh.echo(LARGE)
        lease, session, left = await mesh.store.grant(120), await mesh.session(), itertools.count(writes, -1)
        session.lease = lease.id
        with monkeypatch.context() as patch:
            direct = mesh.storage.blobs.direct
            for owner, name in (
                (mesh.store, "commit"),
                *((direct, n) for n in ("put", "swap", "delete_folder")),
            ):
                patch.setattr(owner, name, failing(getattr(owner, name), left, landed))
            failure, *_ = await asyncio.gather(
                Archiver(mesh.storage, session).round(), return_exceptions=True
            )
        assert (await mesh.finish(run)).output == {"say": LARGE}
        await lease.revoke()
        await mesh.archive()
        assert (await mesh.finish(run)).output == {"say": LARGE}
        assert not await mesh.keys("journal/") and not await mesh.keys(keys.SEALED)
        assert len(mesh.blobs()) == writes + 1
        if failure is None:
            break
        assert isinstance(failure, Unavailable)
    assert writes >= 5


async def test_cells_share_the_work_and_do_none_twice(etcd_mesh, monkeypatch):
    mesh, written = etcd_mesh, []
    runs = [await mesh.echo(n) for n in range(30)]
    swap = mesh.storage.blobs.direct.swap
    monkeypatch.setattr(
        mesh.storage.blobs.direct, "swap", lambda name, *data: written.append(name) or swap(name, *data)
    )
    jobs = [asyncio.create_task(archive.keep_archiving(mesh.storage, await mesh.session())) for _ in range(3)]

    async def done():
        return not await mesh.keys(keys.SEALED)

    await until(done)
    for job in jobs:
        job.cancel()
    await asyncio.wait(jobs)
    archived = [
        await mesh.storage.archives.volumes.read(id) for id in filter(None, map(volumes.id_in, written))
    ]
    assert sorted(owner for members in archived for owner in members) == sorted(map(keys.archived, runs))
    assert len(await mesh.keys("archived/")) == len(runs)


async def test_a_cell_leaves_alone_what_it_is_not_cleared_for(mesh):
    run = await mesh.echo()
    await Archiver(mesh.storage, await mesh.session(cleared=False)).round()
    assert await mesh.keys(keys.journal(run))


@pytest.mark.tampers
async def test_a_run_that_cannot_be_read_stays_and_the_rest_are_archived(mesh, caplog):
    lacking, garbled, sound = await mesh.echo(LARGE), await mesh.echo(), await mesh.echo()
    next(file for name, file in mesh.blobs().items() if lacking in name).unlink()
    await mesh.store.commit([Put(keys.segment(garbled, 0), b"noise")])
    await mesh.archive()
    assert await mesh.keys("archived/") == [keys.archived(sound)]
    assert await mesh.keys(keys.journal(lacking)) and await mesh.keys(keys.journal(garbled))
    assert f"run {lacking} stays in the store" in caplog.text


@pytest.mark.tampers
async def test_a_changed_or_missing_archive_is_named(mesh):
    run = await mesh.echo()
    await mesh.archive()
    [(name, file)] = mesh.blobs().items()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StoreError, match=f"{name} has been changed"):
        await mesh.client.get(run)
    file.unlink()
    with pytest.raises(StoreError, match=f"{name} is not in the blob store"):
        await mesh.client.export(run)


@pytest.mark.parametrize("archived", [False, True])
async def test_a_rewrite_leaves_no_other_copy(mesh, archived):
    run = await mesh.echo(LARGE)
    if archived:
        await mesh.archive()
    await archive.rewrite(mesh.storage, run, without_payloads)
    await archive.rewrite(mesh.storage, run, without_payloads)
    await mesh.archive()
    assert len(mesh.blobs()) == 1 and b"secret secret" not in unpacked(await mesh.client.export(run))
    assert not await mesh.keys("journal/")
    assert (await mesh.storage.ending(run)).error == "the run's output was redacted"


@pytest.mark.parametrize("value, call", [(LARGE, "put"), (LARGE[:40_000], "swap")], ids=["long", "short"])
async def test_a_slow_archiver_does_not_bring_back_what_was_redacted(mesh, monkeypatch, value, call):
    run, direct = await mesh.echo(value), mesh.storage.blobs.direct
    write = getattr(direct, call)

    async def overtaken(*given):
        monkeypatch.undo()
        await archive.rewrite(mesh.storage, run, without_payloads)
        return await write(*given)

    monkeypatch.setattr(direct, call, overtaken)
    await mesh.archive()
    assert len(mesh.blobs()) == 1 and b"secret secret" not in unpacked(await mesh.client.export(run))


async def test_a_live_run_cannot_be_rewritten(mesh):
    with pytest.raises(archive.NotSealed, match="wait for it to end"):
        await archive.rewrite(mesh.storage, await mesh.start(WAITS), without_payloads)


async def test_a_mesh_with_two_blob_stores_says_so_and_keeps_everything_readable(mesh, tmp_path, caplog):
    assert await mesh.storage.blobs.announce("first") is None
    with caplog.at_level(logging.WARNING):
        async with connected(mesh.home, configure(blobs=str(tmp_path / "elsewhere"))) as other:
            assert "not the one that the mesh uses" in caplog.text
            assert "not the one that the mesh uses" in await other.blobs.announce("second")
            assert "has another blob store" in await mesh.storage.blobs.announce("first")
            run = await mesh.echo(LARGE)
            await mesh.archive()
            assert not mesh.blobs()
            assert (await other.ending(run)).output == {"say": LARGE}

    assert await mesh.storage.blobs.announce("second") is None
    await mesh.archive()
    assert not await mesh.keys("journal/") and not await mesh.keys("blob/")
    assert (await mesh.finish(run)).output == {"say": LARGE}


async def test_a_result_of_any_size_is_kept_in_the_store_until_the_blob_store_is_shared(mesh, tmp_path):
    await mesh.storage.blobs.announce("first")
    async with connected(mesh.home, configure(blobs=str(tmp_path / "elsewhere"))) as other:
        await other.blobs.announce("second")
    run = await mesh.start("nodes: {make: {type: skill, skill: text, input: {size: 2000000}}}")
    assert (await mesh.finish(run)).output == {"make": "x" * 2_000_000}
    assert not mesh.blobs()
    await forget_strangers(mesh.store, clock.now() + DAY)
    await mesh.archive()
    assert not await mesh.keys("journal/") and not await mesh.keys("blob/")
    assert (await mesh.finish(run)).output == {"make": "x" * 2_000_000}
