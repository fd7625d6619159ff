import asyncio
import io
import sqlite3
from contextlib import closing, suppress

import pytest

from cellmesh.cell.home.connect import ledger_identity
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.ledger import export, sequencer, tiles
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.background import turn
from cellmesh.journal import ledger
from cellmesh.journal.encoding import digest
from cellmesh.journal.ledger import LeafKind
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import Delete, DeletePrefix, Put, StoreError, Unavailable
from tests.support.cli import Cli
from tests.support.journals import Writer
from tests.support.runs import until
from tests.support.upkeep import WAITS, upkept


async def queue(mesh, numbers):
    """Leaves of runs that need not exist."""
    leaves = {f"r{n:05}": ledger.leaf(f"r{n:05}", Kind.START, digest(b"%d" % n)) for n in numbers}
    await asyncio.gather(
        *(mesh.store.commit([Put(keys.leaf(run, LeafKind.START), leaf)]) for run, leaf in leaves.items())
    )
    return leaves


async def stored_leaves(mesh):
    return [leaf async for leaves in (await tiles.Tree.open(mesh.storage)).leaves() for leaf in leaves]


async def test_runs_and_children_are_anchored_once_there_is_a_checkpoint(mesh):
    async def anchored(run):
        report = verify(await mesh.client.export(run, wait=False), mesh.home.trust())
        assert report.problem is None
        return [each.checkpoint is not None for each in report.runs]

    parent, waiting = await mesh.family(), await mesh.start(WAITS)
    await mesh.finish(parent)
    assert await anchored(parent) == [False, False]
    await mesh.checkpoint()
    await mesh.archive()
    assert (await anchored(parent), await anchored(waiting)) == ([True, True], [True])
    await mesh.client.send("desk", "go")
    await mesh.finish(waiting)
    assert await anchored(waiting) == [False]
    await mesh.checkpoint()
    assert await anchored(waiting) == [True]


async def test_every_leaf_is_proven_across_tiles_of_every_height(mesh, monkeypatch):
    for module in tiles, sequencer:
        monkeypatch.setattr(module, "TILE_LEVELS", 2)
        monkeypatch.setattr(module, "TILE_WIDTH", 4)
    monkeypatch.setattr(sequencer, "PAGE_BYTES", 2000)
    leaves = {}
    for first, last in (0, 1), (1, 16), (16, 17), (17, 64), (64, 150):
        leaves |= await queue(mesh, range(first, last))
        await mesh.checkpoint()
        await sequencer.move_full_tiles(mesh.storage)
        current = await tiles.Tree.open(mesh.storage)
        for run, leaf in leaves.items():
            anchor = await current._prove(run, leaf)
            assert anchor.check(mesh.storage.trust, leaf).size == last
    assert len(await mesh.keys(keys.TILES)) == 4
    assert len(mesh.blobs()) == 150 // 4 + 150 // 16 + 150 // 64


async def test_a_sequencer_may_die_after_any_commit(mesh, monkeypatch):
    leaves, commit, key = {}, mesh.store.commit, ledger_identity(mesh.home)
    for commits in range(1, 9):
        leaves |= await queue(mesh, range(len(leaves), len(leaves) + 50))
        lease, left = await mesh.store.grant(60), iter(range(commits))

        async def dying(*arguments, left=left):
            if next(left, None) is None:
                raise Unavailable("cut off")
            return await commit(*arguments)

        with monkeypatch.context() as patch, suppress(Unavailable):
            patch.setattr(mesh.store, "commit", dying)
            await sequencer.sequence(mesh.storage, key, lease.id)
        await lease.revoke()
        await mesh.checkpoint()
    tree = await tiles.Tree.open(mesh.storage)
    assert sorted(await stored_leaves(mesh)) == sorted(leaves.values())
    assert all([await tree._prove(run, leaf) for run, leaf in leaves.items()])


async def test_rival_sequencers_with_unsure_commits_add_each_leaf_once(etcd_mesh, monkeypatch):
    mesh, commits = etcd_mesh, []
    leaves, commit = await queue(mesh, range(600)), etcd_mesh.store.commit

    async def unsure(*arguments):
        revision = await commit(*arguments)
        commits.append(revision)
        if len(commits) in (2, 4, 20, 45, 70):
            raise Unavailable("no answer in time")
        return revision

    monkeypatch.setattr(sequencer, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(mesh.store, "commit", unsure)
    key = ledger_identity(mesh.home)
    jobs = [
        asyncio.create_task(sequencer.keep_sequencing(mesh.storage, await mesh.session(), key))
        for _ in range(3)
    ]
    assert (await sequencer.checkpoint(mesh.storage, None)).size == 600
    monkeypatch.setattr(mesh.store, "commit", commit)
    leaves |= await queue(mesh, [600])  # Tiles that a failed turn left in the store move at the next.
    await sequencer.checkpoint(mesh.storage, None)
    await until(lambda: len([name for name in mesh.blobs() if "~" not in name]) == 2)
    for job in jobs:
        job.cancel()
    await asyncio.wait(jobs)
    assert sorted(await stored_leaves(mesh)) == sorted(leaves.values())


async def test_a_checkpoint_says_when_no_one_can_sign(mesh, monkeypatch):
    monkeypatch.setattr(sequencer, "WAIT_SECONDS", 0.2)
    await mesh.echo()
    with pytest.raises(StoreError, match="a home that has the ledger's key"):
        await sequencer.checkpoint(mesh.storage, None)
    async with turn(mesh.store, "ledger", (await mesh.session()).lease):
        with pytest.raises(StoreError, match="no cell has added"):
            await mesh.checkpoint()
    assert await mesh.checkpoint()


async def test_an_honest_mesh_passes(mesh):
    empty = await mesh.checkpoint()
    await mesh.finish(await mesh.family())
    await mesh.archive()
    kept = await mesh.checkpoint()
    await mesh.echo(), await mesh.start(WAITS)
    for since in empty, kept, "\ufeff" + kept.replace("\n", "\r\n"):
        found = await mesh.audit(since)
        assert (found.verdict, found.runs, found.leaves, found.unanchored) == ("complete", 4, 7, [])
        assert found.bundles == {"complete": 2, "valid_so_far": 1}


async def test_a_deleted_run_is_missing(mesh):
    gone, _ = await mesh.echo(), await mesh.echo()
    kept = await mesh.checkpoint()
    summary, _ = await summaries.read(mesh.store, gone)
    await mesh.store.commit(
        [*summaries.erase(summary), DeletePrefix(keys.journal(gone)), Delete(keys.placed(gone))]
    )
    found = await mesh.audit(kept)
    assert (found.verdict, found.missing, found.removed) == ("invalid", [gone], [])


async def test_a_run_whose_seal_was_cut_off_is_changed(mesh):
    run = await mesh.echo()
    kept = await mesh.checkpoint()
    await mesh.store.commit([Delete((await mesh.keys(keys.journal(run)))[-1])])
    found = await mesh.audit(kept)
    assert (found.verdict, found.changed) == ("invalid", [run])


async def test_a_run_signed_anew_is_caught_whatever_is_done_to_the_ledger(mesh):
    def signed_anew(journal):
        reader = Reader(mesh.storage.trust, run, journal.objects)
        writer = Writer(mesh.home.cell_identity("local"), run, 999)
        for entry in reader.entries(journal.entries):
            writer.append(entry.record)
        return writer.journal

    async def requeue():
        for kind, (body, _) in (Kind.START, forged.entries[0]), (Kind.SEAL, forged.entries[-1]):
            await mesh.store.commit(
                [Put(keys.leaf(run, LeafKind(kind)), ledger.leaf(run, kind, digest(body)))]
            )

    run = await mesh.echo()
    kept = await mesh.checkpoint()
    await archive.rewrite(mesh.storage, run, signed_anew)
    forged = await mesh.storage.journal(run)
    found = await mesh.audit(kept)
    assert (found.verdict, found.changed, found.bundles) == ("invalid", [run], {"complete": 1})
    await requeue()
    assert (await mesh.audit(kept)).changed == [run]
    await mesh.store.commit([DeletePrefix("ledger/")])
    await requeue()
    assert (await mesh.audit()).verdict == "complete"
    assert "it was rewritten" in (await mesh.audit(kept)).problem


async def test_a_store_rolled_back_to_a_backup_is_caught_also_once_it_has_grown_again(tmp_path):
    backup = str(tmp_path / "backup.db")
    async with upkept(tmp_path) as mesh:
        await mesh.echo()
        await mesh.checkpoint()
        with (
            closing(sqlite3.connect(mesh.home.store_address)) as live,
            closing(sqlite3.connect(backup)) as copy,
        ):
            live.backup(copy)
        await mesh.echo()
        kept = await mesh.checkpoint()
    (tmp_path / "home/store.db").unlink()
    async with upkept(tmp_path, backup) as mesh:
        assert "has 3 leaves, but had 4" in (await mesh.audit(kept)).problem
    async with upkept(tmp_path, backup) as mesh:  # The one that noticed the restore starts nothing.
        await mesh.echo(), await mesh.echo()
        found = await mesh.audit(kept)
        assert found.verdict == "invalid" and "rolled back" in found.problem and found.checkpoint is None


@pytest.mark.tampers
async def test_a_run_that_cannot_be_read_is_left_out_and_found_missing(mesh):
    broken, _ = await mesh.echo(), await mesh.echo()
    await mesh.store.commit([Put(keys.segment(broken, 0), b"noise")])
    exported = await export.export_all(mesh.storage, io.BytesIO(), ledger_identity(mesh.home))
    assert (exported.runs, list(exported.unreadable)) == (1, [broken])
    assert (await mesh.audit()).missing == [broken]


async def test_no_damage_to_an_export_passes_or_raises(mesh):
    await mesh.echo()
    data, trust = await mesh.exported(), mesh.home.trust()
    for at in [*range(40), *range(40, len(data), 13), *range(len(data) - 6, len(data))]:
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            assert audit(io.BytesIO(damaged), trust, None).verdict == "invalid", at


async def test_the_commands_work_with_no_cell_running(tmp_path):
    async with upkept(tmp_path) as mesh:
        run = await mesh.echo()
    cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
    (tmp_path / "kept").write_text(cli("checkpoint").stdout, encoding="utf-8")
    arguments = "audit", "period", "--root", mesh.home.root_public_file, "--since", "kept"
    async with upkept(tmp_path) as mesh:
        (tmp_path / "period").write_bytes(await mesh.exported())
        assert cli.json(*arguments).items() >= {"verdict": "complete", "since": 2, "runs": 1}.items()
        await mesh.store.commit([Delete(keys.summary(run))])
        (tmp_path / "period").write_bytes(await mesh.exported())
    assert f"missing     {run}" in cli(*arguments, status=1).stdout


async def test_a_serving_cell_archives_and_sequences_by_itself(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address) as mesh:
        run = await mesh.echo()
        cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path, CELLMESH_STORE=etcd_address)
        cli.env["CELLMESH_BLOBS"] = mesh.home.blobs_address
        with cli.spawn("cell", "--name", "keeper", "--listen", "127.0.0.1:0"):
            await until(lambda: mesh.store.get(keys.archived(run)))
            await until(lambda: tiles.Tree.open(mesh.storage))
            await asyncio.to_thread(cli, "export", "--all", "-o", "period")
        found = await asyncio.to_thread(cli.json, "audit", "period", "--root", mesh.home.root_public_file)
        assert (found["verdict"], found["runs"], found["leaves"]) == ("complete", 1, 2)


async def test_a_checkpoint_kept_from_before_the_ledger_key_was_replaced_still_serves(tmp_path):
    async with upkept(tmp_path) as mesh:
        await mesh.echo()
        kept = await mesh.checkpoint()
    cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
    cli("rotate", "ledger")
    cli("revoke", "ledger", "--retired")
    async with upkept(tmp_path) as mesh:
        found = await mesh.audit(kept)
    assert (found.verdict, found.since) == ("complete", 2) and found.checkpoint != kept
