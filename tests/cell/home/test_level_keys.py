"""Clearance holds through the life of the level keys, and a lost or wrong key destroys nothing."""

import asyncio
import shutil
import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home import handovers, level_keys, level_rotation, rotation
from cellmesh.cell.home.connect import connected, ledger_identity
from cellmesh.cell.home.doctor import Health, Part, examine
from cellmesh.cell.home.folder import Home, HomeError
from cellmesh.cell.home.level_rotation import destroy_retired, rotate
from cellmesh.cell.runtime.recovery import recover, release
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.worker import members
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.lifecycle import archive, revocations
from cellmesh.coordinator.lifecycle.archive import Archiver
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.lifecycle.rewrapping import rewrap
from cellmesh.coordinator.runs import clock, keys
from cellmesh.journal.certificates import Purpose, Untrusted
from cellmesh.journal.encryption import MAGIC, Envelope, Keyring, Locked
from cellmesh.journal.keys import public_from_text
from cellmesh.journal.levels import MAX_KEYS, Grant, LevelKey, handed_over, keys_of
from cellmesh.journal.store.addresses import StoreOptions, open_store
from cellmesh.journal.store.contract import Put, StoreError, scan
from tests.support.cli import Cli
from tests.support.runs import Bench, until
from tests.support.upkeep import FakeSession

FLOW = """
metadata: {name: LEVEL, placement: {clearance: LEVEL}, output: "${{ [nodes.say, nodes.hear] }}"}
nodes:
  say: {type: skill, skill: say, input: {value: "${{ input }}"}}
  hear: {type: inbox, agent: LEVEL, match: "message != input"}
edges: [{from: say, to: hear}]
"""


def say(value):
    if value == "nothing":
        raise cellmesh.Rejected("nothing to say")
    return value


class Site:
    """The root's home, which has the store, and the homes of cells beside it."""

    def __init__(self, folder):
        self.folder, self.root = folder, Home(folder / "home").create()
        self.where = {"store": self.root.store_address, "blobs": self.root.blobs_address}

    def enrol(self, name, clearance):
        self.root.enroll(Purpose.CELL, name, clearance=clearance)
        return self.hand_out(name)

    def hand_out(self, name):
        (cells := self.folder / name / "cells").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.root.root_public_file, cells.parent)
        for suffix in (".key", ".cert"):
            shutil.copy(self.root.file(Purpose.CELL, name, suffix), cells / "draft")
            (cells / "draft").replace(cells / f"{name}{suffix}")
        return Home(cells.parent)

    def storage(self, home=None):
        return connected(home or self.root, configure(**self.where))

    @asynccontextmanager
    async def cell(self, name):
        (config := self.folder / f"{name}.json").write_text(
            str({**self.where, "name": name}).replace("'", '"')
        )
        async with cellmesh.open(self.folder / name, skills=[say], config=config) as client:
            yield Bench(self.folder, client)

    async def begin(self, bench, level="secret"):
        run = await bench.start(FLOW.replace("LEVEL", level), "said")
        await bench.step(run, "message")
        return run

    async def end(self, bench, run, level="secret"):
        await bench.client.send(level, "heard")
        assert (await bench.finish(run)).output == ["said", "heard"]
        return run

    async def archive(self):
        async with self.storage() as storage:
            session = FakeSession(self.root.cell_identity("keeper"), (await storage.store.grant(60)).id)
            await Archiver(storage, session).round()

    async def rotate(self, level=None):
        async with self.storage() as storage:
            return await rotate(self.root, storage, level)

    async def revoke(self, name):
        return await asyncio.to_thread(Cli(self.folder), "revoke", "cell", name, "--home", self.root.path)

    async def keys_in_reach(self, home):
        async with self.storage() as storage:
            follower = level_keys.KeyFollower(home, home.trust(), storage.store)
            return [Grant(b"", await follower.private_keys())]

    async def destroy(self):
        async with self.storage() as storage:
            return await destroy_retired(self.root, storage)

    async def opened_by(self, grants):
        """The levels of the envelopes, in the store and the blob store, that these keys unwrap."""
        async with self.storage() as storage:
            values = [item.value async for item in scan(storage.store, "")]
            keyring = Keyring(storage.trust.levels, storage.keyring.levels, keys_of(grants))
        values += [file.read_bytes() for file in (self.root.path / "blobs").rglob("*") if file.is_file()]
        envelopes = [Envelope.decode(MAGIC + rest, "") for value in values for rest in value.split(MAGIC)[1:]]
        return {keyring.names[each.rank] for each in envelopes if each.wrapped[2:10].hex() in keyring.key_ids}

    def copy_store(self, source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    async def findings(self, home, name=None):
        found = await examine(home, configure(name=name, **self.where))
        return {each.health: each.text for each in found if each.part is Part.LEVEL_KEYS}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(level_keys, "FOLLOW_SECONDS", 0.02)
    monkeypatch.setattr(level_rotation, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(level_rotation, "POLL_SECONDS", 0.01)
    made = Site(tmp_path)
    made.vault, made.edge = made.enrol("vault", "secret"), made.enrol("edge", "public")
    return made


def out_of_reach(patch):
    """No running cell gets its new keys through the store."""
    patch.setattr(level_rotation, "PATIENCE_SECONDS", 0)
    patch.setattr(handovers, "give", lambda *_: asyncio.sleep(0))


async def test_only_a_cleared_cell_takes_a_run_over_also_one_that_is_enrolled_later(site):
    async with site.cell("edge") as edge:
        async with site.cell("vault") as vault:
            secret, public = await site.begin(vault), await site.begin(vault, "public")
        await edge.client.send("secret", "heard")
        await site.end(edge, public, "public")
        assert not (await edge.client.get(secret)).status.final
        with pytest.raises(cellmesh.ClientError):
            await edge.client.export(secret)
        site.enrol("late", "secret")
        async with site.cell("late") as late:
            assert (await late.finish(secret)).output == ["said", "heard"]
    assert await site.opened_by(site.edge.grants()) == {"public"}


async def test_a_rotation_waits_for_running_cells_and_leaves_nothing_under_the_old_keys(site, monkeypatch):
    old = site.root.grants()
    async with site.cell("vault") as vault, site.cell("edge") as edge:
        ended = await site.end(vault, await site.begin(vault))
        failed = (await vault.run(FLOW.replace("LEVEL", "secret"), "nothing")).id
        await site.archive()
        live = await site.begin(vault)
        with monkeypatch.context() as patch:
            out_of_reach(patch)
            assert (await site.rotate()).waiting == ["edge", "vault"]
        assert "not finished" in (await site.findings(site.root))[Health.WARNING]
        with pytest.raises(HomeError, match="under way"):
            await site.destroy()
        meanwhile = await site.begin(edge, "public")
        site.hand_out("vault"), site.hand_out("edge")
        monkeypatch.setattr(level_rotation, "PATIENCE_SECONDS", 60)
        done, during = await asyncio.gather(site.rotate(), site.begin(vault, "confidential"))
        assert (done.waiting, done.unreadable) == ([], [])
        assert len((await site.destroy()).destroyed) == len(old[0].keys)
        site.hand_out("vault"), site.hand_out("edge")
        assert await site.opened_by(old) == set()
        assert await site.opened_by(site.edge.grants()) == {"public"}
        await site.end(edge, meanwhile, "public")
    async with site.cell("vault") as vault:
        await site.end(vault, live)
        await site.end(vault, during, "confidential")
        await vault.finish(ended)
        assert "nothing to say" in "".join([line.text async for line in vault.client.logs(failed)])


async def test_a_revoked_cell_gets_no_new_key_not_even_of_a_rotation_that_was_under_way(site, monkeypatch):
    out_of_reach(monkeypatch)
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
        site.enrol("stolen", "secret")
        assert (await site.rotate()).waiting == ["vault"]
    stolen = site.hand_out("stolen").grants()
    await site.revoke("stolen")
    assert await site.opened_by(stolen + site.hand_out("stolen").grants()) == set()
    assert list(await site.findings(site.root)) == [Health.OK]
    async with site.storage(site.hand_out("vault")) as storage:
        assert (await LocalClient(storage).get(run)).output == ["said", "heard"]


async def test_revoke_shuts_a_cell_out_and_the_others_go_on_with_the_files_that_they_have(site):
    stolen = site.enrol("stolen", "secret")
    async with site.cell("vault") as vault:
        before = await site.begin(vault)
        assert await site.opened_by(await site.keys_in_reach(stolen)) == {"secret"}
        await site.revoke("stolen")
        await site.end(vault, before)
        after = await site.begin(vault)
        assert await site.opened_by(await site.keys_in_reach(stolen)) == set()
    await site.rotate()
    assert {key.rank for key in keys_of(await site.keys_in_reach(site.edge))} == {0}
    assert list(await site.findings(site.vault, "vault")) == [Health.OK]
    async with site.cell("vault") as vault:
        await site.end(vault, after)


async def test_a_repeated_revoke_does_only_what_is_left(site):
    async def state():
        async with site.storage() as storage:
            items = [item async for item in scan(storage.store, "")]
        files = (file for file in site.root.path.rglob("*") if file.is_file() and "store.db" not in str(file))
        return items, {file: file.read_bytes() for file in files}

    stolen = site.enrol("stolen", "secret")
    async with site.cell("vault") as vault:
        await site.end(vault, await site.begin(vault))
    await site.revoke("stolen")
    before = await state()
    assert "Nothing was changed" in (await site.revoke("stolen")).stdout
    assert await state() == before

    level_keys = site.root.level_keys()
    [seals] = site.root.path.glob("blobs/**/seals/0")
    seals.unlink()
    await site.revoke("stolen")
    assert seals.exists() and site.root.level_keys() == level_keys
    assert await site.opened_by(stolen.grants()) == set()


@pytest.mark.parametrize("killed_at", ["publish", "rotate", "rewrap"])
async def test_a_revoke_that_was_killed_is_finished_by_a_repeat(site, killed_at):
    stolen = site.enrol("stolen", "secret")
    async with site.cell("vault") as vault:
        await site.end(vault, await site.begin(vault))
    module = (revocations if killed_at == "publish" else level_rotation).__name__
    dies = f"import os, runpy, {module} as it; it.{killed_at} = lambda *_: os._exit(9); "
    command = "-c", dies + "runpy.run_module('cellmesh', run_name='__main__')", "revoke", "cell", "stolen"
    process = await asyncio.create_subprocess_exec(sys.executable, *command, "--home", site.root.path)
    assert await process.wait() == 9 and await site.opened_by(stolen.grants())
    assert "The level keys are new" in (await site.revoke("stolen")).stdout
    assert await site.opened_by(stolen.grants()) == set()
    assert "Nothing was changed" in (await site.revoke("stolen")).stdout


async def test_a_handover_in_a_backup_is_void_once_the_earlier_keys_are_destroyed(site):
    await site.rotate()
    [holder] = site.vault.holder_keys()
    async with site.storage() as storage:
        backup = await handovers.sent_to(storage.store, holder)
    held = keys_of(site.vault.grants())
    assert len(handed_over(backup, holder, held)) == len(held)
    assert handed_over([backup[0][:-1]], holder, held) == []
    await site.rotate()
    await site.destroy()
    assert handed_over(backup, holder, keys_of(site.hand_out("vault").grants())) == []


async def test_a_store_from_before_a_rotation_gets_the_handovers_again(site):
    await site.archive()
    site.copy_store(site.root.store_address, backup := site.folder / "backup.db")
    await site.rotate()
    site.copy_store(backup, site.root.store_address)
    async with site.storage() as storage, site.storage(site.edge) as edge:
        await recover(storage, print)
        assert (edge.keyring.levels.generation, edge.keyring.held) == (1, ["public"])


@pytest.mark.parametrize("first", ["vault", "root"])
async def test_a_restore_from_before_a_revoke_keeps_the_archive_readable_and_the_cell_out(site, first):
    stolen = site.enrol("stolen", "secret")
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
    await site.archive()
    site.copy_store(site.root.store_address, backup := site.folder / "backup.db")
    await site.revoke("stolen")
    site.copy_store(backup, site.root.store_address)
    shutil.rmtree(site.root.revocations_folder)
    async with site.storage(getattr(site, first)) as storage:
        with pytest.raises(StoreError, match="restored"):
            await site.rotate()
        await recover(storage, print)
    async with site.cell("vault") as vault:
        assert (await vault.client.get(run)).output == ["said", "heard"]
    async with site.storage(stolen) as storage:
        assert storage.keyring.held == []


@pytest.mark.parametrize("first", ["edge", "root"])
async def test_recovery_wraps_a_snapshot_from_before_a_revoke_anew(site, first):
    stolen = site.enrol("stolen", "secret")
    async with site.cell("vault") as vault:
        run = await site.begin(vault)
        site.copy_store(site.root.store_address, backup := site.folder / "backup.db")
    await site.revoke("stolen")
    site.copy_store(backup, site.root.store_address)
    async with site.storage(getattr(site, first)) as storage:
        await recover(storage, print)
    async with site.cell("vault") as vault, site.storage() as storage:
        assert await site.opened_by(stolen.grants()) == set()
        await release(storage, [run])
        await site.end(vault, run)


async def test_a_revoked_cell_that_is_started_again_says_why_it_cannot_join(site):
    await site.archive()
    await site.revoke("edge")
    with pytest.raises(Untrusted, match="the key of 'edge' has been revoked"):
        async with site.cell("edge"):
            pass


async def test_the_cells_in_a_snapshot_do_not_keep_its_old_keys_in_use(site):
    async with site.cell("edge"), site.storage() as storage:
        [member] = [item async for item in scan(storage.store, members.MEMBERS)]
    await site.archive()
    site.copy_store(site.root.store_address, backup := site.folder / "backup.db")
    await site.revoke("vault")
    site.copy_store(backup, site.root.store_address)
    store = await open_store(site.root.store_address, StoreOptions())
    await store.commit([Put(member.key, member.value)])  # As on etcd, whose snapshots have the leases.
    await store.close()
    async with site.storage(site.edge) as storage:
        assert storage.keyring.levels.generation == 1


def test_a_key_that_was_replaced_is_revoked_with_its_name_and_not_enrolled_again(site):
    cli = Cli(site.folder, CELLMESH_HOME=site.root.path)
    file = Home(site.folder / "machine").make_key(Purpose.CELL, "edge")
    old = site.edge.cell_identity("edge").certificate.public
    for _ in range(2):
        cli("enroll", "--cell", "edge", "--public", file)
    assert "kept elsewhere" in cli("enroll", "--cell", "edge", status=2).stderr
    retired, every = (
        [each.public for each in rotation.revocable(site.root, Purpose.CELL, "edge", retired_only=only)]
        for only in (True, False)
    )
    assert (retired, every) == ([old], [old, public_from_text(file.read_bytes())])


@pytest.mark.parametrize("whose", [("ledger", "--retired"), ("root",)])
async def test_a_routine_revoke_waits_for_the_cells_that_sign_checkpoints(site, whose):
    cli = Cli(site.folder, CELLMESH_HOME=site.root.path)
    site.root.enroll(Purpose.LEDGER, "ledger")
    old = ledger_identity(site.root)
    rotation.rotate(site.root, Purpose.LEDGER, "ledger"), rotation.rotate_root(site.root)
    site.hand_out("edge")
    async with site.cell("edge"), site.storage() as storage:
        [(member, _)] = await members.live(storage.store, storage.trust)
        session = FakeSession(site.edge.cell_identity("edge"), member.lease)
        serving = asyncio.create_task(sequencer.keep_sequencing(storage, session, old))
        await until(lambda: sequencer.is_served(storage))
        refused = await asyncio.to_thread(cli, "revoke", *whose, status=2)
        serving.cancel()
        await asyncio.wait([serving])
    assert "still sign checkpoints with it: edge" in refused.stderr
    await asyncio.to_thread(cli, "revoke", *whose)


async def test_a_levels_key_from_before_two_revokes_is_completed_from_the_store(site):
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
    backup = site.root.level_keys()
    await site.revoke("edge"), await site.revoke("vault")
    latest = site.root.level_keys()
    site.root.write_level_keys(backup)
    async with site.storage() as storage:
        assert (await LocalClient(storage).get(run)).output == ["said", "heard"]
    assert site.root.level_keys() == latest


@pytest.mark.parametrize("is_restored", [False, True])
async def test_an_old_levels_key_is_completed_under_a_new_root(site, is_restored):
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
    await site.archive()
    site.copy_store(site.root.store_address, snapshot := site.folder / "backup.db")
    backup = site.root.level_keys()
    await site.rotate()
    latest = site.root.level_keys().keys
    rotation.rotate_root(site.root)
    site.root.write_level_keys(backup)
    rotation.rotate_root(site.root)  # This home has not seen the store since.
    if is_restored:
        site.copy_store(snapshot, site.root.store_address)
    async with site.cell("home") as cell:
        assert (await cell.client.get(run)).output == ["said", "heard"]
    assert (site.root.level_keys().keys, len(site.root.root_keys())) == (latest, 3)
    await site.destroy()
    assert [key.public for key in site.root.root_keys()] == [site.root.trust().root.public]


async def test_a_cell_keeps_up_with_a_replaced_key_and_with_a_certificate_of_destroyed_keys(site):
    rotation.rotate(site.root, Purpose.CELL, "vault")
    await site.rotate()
    await site.destroy()
    await site.revoke("edge")
    async with site.cell("vault") as vault:
        await site.end(vault, await site.begin(vault))


@pytest.mark.parametrize("whose", [("cell", "vault", "--retired"), ("root",)])
async def test_a_routine_revoke_waits_for_the_cells_and_runs_that_need_the_key(site, whose):
    def revoke(*more, status):
        cli = Cli(site.folder, CELLMESH_HOME=site.root.path)
        return asyncio.to_thread(cli, "revoke", *whose, *more, status=status)

    async with site.cell("vault") as vault:
        run = await site.begin(vault)
        rotation.rotate(site.root, Purpose.CELL, "vault"), rotation.rotate_root(site.root)
        assert "cells still sign with it: vault" in (await revoke(status=2)).stderr
    assert run in (await revoke(status=2)).stderr
    assert not site.root.trust().revocations
    site.hand_out("vault")
    async with site.cell("vault") as vault:
        await site.end(vault, run)
        later = await site.begin(vault)
    await revoke(status=0)
    rotation.rotate(site.root, Purpose.CELL, "vault"), rotation.rotate_root(site.root)
    assert later in (await revoke(status=2)).stderr
    await revoke("--stolen", status=0)
    await revoke(status=0)
    shutil.rmtree(site.root.path)  # That run can never verify.


def test_revoke_makes_no_store_of_its_own(tmp_path):
    cli = Cli(tmp_path)
    cli("enroll", "--cell", "edge")
    assert "check CELLMESH_STORE" in cli("revoke", "cell", "edge", status=None).stderr


async def test_one_level_rotates_alone_and_a_rotation_that_dies_is_taken_up(site, monkeypatch):
    async with site.cell("vault") as vault:
        await site.end(vault, await site.begin(vault))
    await site.archive()
    old = site.root.grants()

    async def dies(storage):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(level_rotation, "rewrap", dies)
        await site.rotate("secret")
    assert (await site.rotate("secret")).rewrapped
    assert len(site.root.level_keys().keys) == len(old[0].keys) + 1
    assert "secret" not in await site.opened_by(old)
    async with site.cell("edge") as edge:
        await site.end(edge, await site.begin(edge, "public"), "public")
    with pytest.raises(HomeError, match="no level 'top'"):
        await site.rotate("top")


@pytest.mark.tampers
@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize("has_conditions", [False, True])
async def test_a_blob_that_is_deleted_while_it_is_wrapped_anew_stays_gone(
    site, monkeypatch, later, rewritten, has_conditions
):
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
    await site.archive()
    async with site.storage() as storage, site.storage() as elsewhere:
        put, swap = storage.blobs.direct.put, storage.blobs.direct.swap
        if rewritten:
            await archive.rewrite(storage, run, lambda piece: piece)

        async def late_and_fatal(name, old, new):
            await sweep(elsewhere, Retention(finished_run_days=1), clock.now() + 2 * DAY)
            await (swap(name, old, new) if has_conditions else put(name, new))
            raise InterruptedError

        monkeypatch.setattr(storage.blobs.direct, "swap", late_and_fatal)
        with pytest.raises(InterruptedError):
            await rotate(site.root, storage, None)

    def left():
        return [file for file in (site.root.path / "blobs/archive").rglob("*") if file.is_file()]

    assert bool(left()) != has_conditions
    await site.rotate()
    async with site.storage() as storage:
        later(hours=2)
        await sweep(storage, Retention(), clock.now())
    assert left() == []


async def test_a_backup_is_readable_until_the_retired_keys_are_destroyed(site):
    store, backup = site.root.store_address, site.folder / "backup.db"
    async with site.cell("vault") as vault:
        run = await site.begin(vault)
    site.copy_store(store, backup)
    await site.rotate()
    site.hand_out("vault"), site.hand_out("edge")
    site.copy_store(backup, store)
    async with site.storage(site.edge) as storage:
        assert (await recover(storage, print)).held == [run]
        await release(storage, None)
        assert storage.keyring.levels.generation == 1
        assert not (await LocalClient(storage).get(run)).steps
    await site.destroy()
    site.hand_out("vault")
    async with site.cell("vault") as vault:
        await site.end(vault, run)

    site.copy_store(store, site.folder / "present.db")
    site.copy_store(backup, store)
    async with site.storage() as storage:
        with pytest.raises(Locked, match=r"the key \w{16} of the level 'secret'"):
            await storage.journal(run)
        assert any(run in what for what in (await rewrap(storage)).unreadable)
    site.copy_store(site.folder / "present.db", store)


async def test_the_level_keys_outlast_the_root_that_signed_them(site):
    async with site.cell("vault") as vault:
        await site.begin(vault)
    rotation.rotate_root(site.root)
    async with site.storage() as storage:
        signed, _ = rotation.revoke(site.root, storage.trust.roots[1], 0)
        await revocations.publish(storage, signed)
    site.hand_out("edge")
    async with site.storage(site.edge) as storage:
        assert storage.keyring.held == ["public"]
    assert not (await site.rotate()).unreadable
    shutil.rmtree(site.root.path)  # Its run was signed under the revoked root.


async def test_handovers_are_read_only_when_there_are_new_ones(site, monkeypatch):
    reads, looks, sent_to, stamp = [], [], handovers.sent_to, site.edge.grants_stamp
    monkeypatch.setattr(level_keys, "SCAN_SECONDS", 1e12)
    monkeypatch.setattr(handovers, "sent_to", lambda *given: reads.append(None) or sent_to(*given))
    monkeypatch.setattr(site.edge, "grants_stamp", lambda: looks.append(None) or stamp())
    async with site.storage(site.edge) as edge:
        await until(lambda: len(looks) > 40)
        assert len(reads) <= 3  # At its opening, at its first look, and when its watch begins.
        await site.rotate()
        await until(lambda: edge.keyring.levels.generation == 1 and edge.keyring.held == ["public"])


async def test_a_running_cell_never_goes_back_to_earlier_keys(site):
    async with site.storage() as storage:
        earlier = (await storage.store.get(keys.LEVELS)).value
        await rotate(site.root, storage, None)
        await storage.store.commit([Put(keys.LEVELS, earlier)])

        async def mended():
            return (await storage.store.get(keys.LEVELS)).value != earlier

        await until(mended)
        assert storage.keyring.levels.generation == 1


@pytest.mark.parametrize("fault", ["lost", "damaged", "of another mesh", "made anew"])
async def test_a_lost_or_wrong_key_is_named_and_destroys_nothing(site, fault):
    file = site.root.level_keys_file
    async with site.cell("vault") as vault:
        run = await site.end(vault, await site.begin(vault))
    await site.rotate()
    right = file.read_bytes()
    match fault:
        case "lost":
            file.unlink()
        case "damaged":
            file.write_bytes(right[:100])
        case "of another mesh":
            shutil.copy(Home(site.folder / "other").create().level_keys_file, file)
        case "made anew":
            site.root.write_level_keys(Grant.generate(site.root.trust(), site.root.root_key("test")))

    def files():
        return {each: each.read_bytes() for each in site.root.path.glob("[clr]*/*")}

    before, named = files(), r"levels\.key"
    for act in (site.rotate, site.destroy):
        with pytest.raises((HomeError, Locked), match=named):
            await act()
    assert "levels.key" in (await site.findings(site.root))[Health.BAD]
    assert files() == before
    file.write_bytes(right)
    async with site.storage() as storage:
        assert (await LocalClient(storage).get(run)).output == ["said", "heard"]


async def test_a_cell_that_missed_a_rotation_names_the_key_and_does_not_start(site, monkeypatch):
    out_of_reach(monkeypatch)
    await site.rotate("internal")
    with pytest.raises(Locked, match=r"the key \w{16} of the level 'internal'"):
        await site.cell("vault").__aenter__()
    for name in ("vault", None):
        assert "'internal'" in (await site.findings(site.vault, name))[Health.BAD]
    assert "reads public (" in (await site.findings(site.edge, "edge"))[Health.OK]


async def test_as_many_keys_as_a_mesh_may_have_fit_in_a_certificate(site):
    grant = site.root.level_keys()
    retired = (LevelKey.generate(0),) * (MAX_KEYS - len(grant.keys) - 1)
    site.root.write_level_keys(Grant(grant.levels, grant.keys + retired))
    await site.rotate("secret")
    assert len(site.hand_out("vault").grants()[0].keys) == MAX_KEYS
    with pytest.raises(HomeError, match=f"over {MAX_KEYS:,} level keys"):
        await site.rotate("secret")
    await site.destroy()
    await site.rotate("secret")
