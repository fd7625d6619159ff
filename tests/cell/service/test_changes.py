"""Whoever can write to the store cannot replace what admins set, or put back an earlier value."""

import asyncio
import io
from contextlib import asynccontextmanager

import msgspec
import pytest

import cellmesh
from cellmesh.cell.client.requests import GetContract
from cellmesh.cell.config import configure
from cellmesh.cell.home import rotation
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import recovery
from cellmesh.cell.service import adoption
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.remotes import records as remotes
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.service.schedules.scheduler import Scheduler
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import changes, sequencer
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import keys
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.encoding import digest
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Delete, DeletePrefix, Put, scan
from tests.deploy.test_unannounced_restore import copy_store
from tests.support.api import document
from tests.support.runs import until

FAR = {"url": "https://far.example", "client_id": "us", "secret": "name", "disabled": True}


def flow(version):
    return document("x", metadata={"output": version}, go={"type": "parallel"})


async def contracts(mesh):
    try:
        return [await mesh.call(GetContract(name="x"))]
    except cellmesh.Conflict:
        return []


KINDS = {
    "caller/": (
        lambda mesh: mesh.add_caller("x", scopes=["read", "admin"]),
        lambda mesh: mesh.remove_caller("x"),
        lambda mesh: mesh.callers(),
    ),
    "person/": (
        lambda mesh: mesh.save_person("x", roles=["finance"]),
        lambda mesh: mesh.save_person("x", roles=[]),
        lambda mesh: mesh.people(),
    ),
    "remote/": (
        lambda mesh: mesh.save_remote("x", **FAR),
        lambda mesh: mesh.save_remote("x", client_id="them"),
        lambda mesh: mesh.remotes(),
    ),
    "workflow/": (
        lambda mesh: mesh.publish(flow("lax")),
        lambda mesh: mesh.publish(flow("strict")),
        lambda mesh: mesh.definitions(all=True),
    ),
    "contract/": (
        lambda mesh: mesh.publish_contract("x", {"clauses": []}),
        lambda mesh: mesh.publish_contract("x", {"schema": False}),
        contracts,
    ),
    "schedule/": (
        lambda mesh: mesh.save_schedule("x", "x", "@hourly"),
        lambda mesh: mesh.pause_schedule("x"),
        lambda mesh: mesh.schedules(),
    ),
}
"""By prefix: how one is set, how it is changed, and how it is listed."""


@asynccontextmanager
async def process(folder):
    async with connected(Home(folder / "home").create(), configure()) as storage:
        mesh = LocalClient(storage)
        mesh.storage, mesh.store = storage, storage.store
        yield mesh


async def last(store, prefix):
    return [item async for item in scan(store, prefix)][-1]


async def faults(mesh):
    await export_all(mesh.storage, file := io.BytesIO(), mesh.storage.ledger_key())
    return [each.fault for each in audit(io.BytesIO(file.getvalue()), mesh.storage.trust, None).admin_faults]


@pytest.mark.parametrize("prefix", KINDS)
async def test_an_earlier_value_counts_only_at_the_price_of_a_finding(tmp_path, prefix):
    first, then, listed = KINDS[prefix]
    async with process(tmp_path) as admin, process(tmp_path) as cell:
        following, store = asyncio.create_task(changes.keep_following(cell.storage, None)), admin.store
        if prefix == "schedule/":
            await admin.publish(flow("lax"))
        await first(admin)
        old, before = await last(store, prefix), await listed(cell)
        await then(admin)
        entry = await last(store, keys.changes(old.key))
        await until(lambda: keys.change(old.key, cell.storage.last_changes[old.key]) == entry.key)
        following.cancel()

        await store.commit([Put(old.key, old.value)])
        async with process(tmp_path) as fresh:
            assert before and await listed(fresh) == [] and await faults(admin) == []

        await store.commit([Delete(entry.key)])
        assert await listed(cell) == [] and await faults(admin) == ["dropped"]

        earlier = await last(store, keys.changes(old.key))
        await store.commit([Put(entry.key, earlier.value)])
        async with process(tmp_path) as fresh:
            assert await listed(fresh) == []

        await first(admin)
        assert len(await listed(cell)) == 1


async def test_a_process_refuses_what_a_restore_put_back_until_the_store_is_recovered(tmp_path):
    async with process(tmp_path) as admin, process(tmp_path) as cell:
        store, backup = tmp_path / "home/store.db", tmp_path / "backup.db"

        async def everything():
            return [await listed(cell) for _, _, listed in KINDS.values()]

        for first, _, _ in KINDS.values():
            await first(admin)
        before = await everything()
        copy_store(store, backup)
        for _, then, _ in KINDS.values():
            await then(admin)
        await cell.add_caller("x")
        after = await everything()
        assert all(old != new for old, new in zip(before, after, strict=True))
        copy_store(backup, store)
        assert not any(await everything())
        with pytest.raises(cellmesh.Unavailable, match="was restored"):
            await admin.save_person("x", scopes=["read"])
        assert not (await recovery.recover(admin.storage, print)).refused
        assert await everything() == after


@pytest.mark.parametrize("value", [b"y", b'"y"', None])
async def test_only_an_admin_marks_the_default_remote(tmp_path, value):
    async with process(tmp_path) as mesh:
        await mesh.save_remote("x", **FAR, default=True)
        await mesh.save_remote("y", **FAR)
        key, other = remotes.mark_key("default"), Delete(remotes.key("default", "x"))
        await mesh.store.commit([Delete(key), other] if value is None else [Put(key, value)])
        with pytest.raises(cellmesh.Conflict, match="not as an admin left it"):
            await mesh.remote_workflows("default")
        assert (await mesh.save_remote("y", default=True)).remote.default


async def test_no_write_passes_for_a_restore(tmp_path):
    async with process(tmp_path) as admin, process(tmp_path) as cell:
        store = admin.store
        await admin.save_person("ann", roles=["finance"])
        copied = [item async for item in scan(store, "")]
        await admin.save_person("ann", roles=[])
        assert len(await cell.people()) == 1
        await store.commit([DeletePrefix(keys.CHANGES)])
        await store.commit([Put(item.key, item.value) for item in copied])
        await admin.storage.marks.declare()
        assert await cell.people() == []


async def test_a_workflow_or_a_schedule_that_no_admin_set_starts_nothing(tmp_path):
    async with process(tmp_path) as mesh:
        store, keyring = mesh.store, mesh.storage.keyring

        async def rewrite(prefix, old, new):
            item = await last(store, prefix)
            text = keyring.decrypt(item.key, item.value)
            assert old in text
            await store.commit([Put(item.key, keyring.encrypt(None, item.key, text.replace(old, new)))])

        await mesh.publish(flow("honest"))
        due = schedules.seconds((await mesh.save_schedule("x", "x", "@hourly", input={"to": "shop"})).next)
        await rewrite("schedule/", b"shop", b"mole")
        with pytest.raises(changes.Unrecorded, match="not what its last admin record set for 'x'"):
            await Scheduler(mesh.storage).fire(due)
        with pytest.raises(cellmesh.Conflict, match="save it again"):
            await mesh.trigger_schedule("x")
        await mesh.remove_schedule("x")

        await rewrite("workflow/", b"honest", b"forged")
        with pytest.raises(cellmesh.Conflict, match="publish or save it again"):
            await mesh.start("x")
        assert (await mesh.runs()).runs == [] and not (await store.range(schedules.AGENDA)).items


async def test_a_person_whose_grant_was_deleted_is_not_taken_for_one_who_was_never_listed(tmp_path):
    async with process(tmp_path) as mesh:
        await mesh.save_person("ann", blocked=True)
        await mesh.store.commit([Delete((await last(mesh.store, "person/")).key)])
        with pytest.raises(cellmesh.Unproven):
            await mesh.acting_for("ann").me()


async def test_a_change_between_the_reads_of_an_item_and_of_its_record_is_no_fault(tmp_path):
    async with process(tmp_path) as mesh, process(tmp_path) as reader:
        await mesh.save_person("ann", roles=["finance"])
        stale = await last(mesh.store, "person/")
        await mesh.save_person("ann", roles=["sales"])

        async def opener(item):
            return msgspec.json.decode(item.value)["person"]["roles"], digest(item.value)

        assert (await changes.checked(reader.storage, stale, opener)).value == ["sales"]


@pytest.mark.parametrize("kind", ["person", "remote", "schedule"])
async def test_an_add_counts_though_another_admin_added_and_removed_meanwhile(tmp_path, monkeypatch, kind):
    add, _, listed = KINDS[f"{kind}/"]
    async with process(tmp_path) as slow, process(tmp_path) as quick:
        await quick.publish(flow("lax"))

        async def overtaken(*arguments):
            monkeypatch.undo()
            await add(quick)
            await getattr(quick, f"remove_{kind}")("x")
            return await slow.store.commit(*arguments)

        monkeypatch.setattr(slow.store, "commit", overtaken)
        await add(slow)
        assert len(await listed(quick)) == 1


async def test_all_that_a_key_set_before_its_revocation_outlasts_it(tmp_path):
    async with process(tmp_path) as root, process(tmp_path) as edge:
        home, storage = Home(tmp_path / "home"), root.storage
        home.enroll(Purpose.CELL, "edge")
        identity = home.cell_identity("edge")
        edge.storage.signer = lambda: Signer.of_cell(identity)
        for first, _, _ in KINDS.values():
            await first(edge)
        before = [await listed(root) for _, _, listed in KINDS.values()]
        tree = Tree(storage, await sequencer.checkpoint(storage, storage.ledger_key()))
        await edge.publish(document("late", go={"type": "parallel"}))

        signed, _ = rotation.revoke(home, identity.certificate, tree.latest.size)
        adopted = await adoption.outlast(storage, tree, storage.trust.knowing([signed]))
        await revocations.publish(storage, signed)
        assert (adopted.kept, adopted.lapsed) == (len(KINDS), ["workflow late"])
        assert [await listed(root) for _, _, listed in KINDS.values()] == before
