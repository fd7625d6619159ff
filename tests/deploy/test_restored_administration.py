"""What admins did after a snapshot comes back with a restore, and a writer of the blob store adds nothing."""

import asyncio
import io
import shutil
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home import level_rotation
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import recovery
from cellmesh.cell.runtime.admin_recovery import AdminRecovery
from cellmesh.cell.runtime.server import Server
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.lifecycle import admin_copies, retention, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import DAY
from cellmesh.coordinator.runs import clock, keys
from cellmesh.journal.certificates import Purpose, parse
from cellmesh.journal.encryption import Envelope
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Unavailable, scan
from tests.cell.service.test_changes import FAR, faults, flow, process
from tests.deploy.test_restore import archived, chain, site, step
from tests.deploy.test_unannounced_restore import copy_store
from tests.support.api import document
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.runs import until
from tests.support.upkeep import upkept

__all__ = ["site"]


async def everything(client):
    """That admins have set."""
    schedules = [(each.name, each.paused, each.input) for each in await client.schedules()]
    lists = [await listed() for listed in (client.callers, client.people, client.remotes)]
    return [*lists, schedules, await client.definitions(all=True)]


def names(found):
    return [each.name for each in found]


def copies(folder):
    return {file for file in (folder / "home/blobs/admin").rglob("*") if file.is_file()}


async def test_a_restore_forgets_nothing_that_admins_did(site):
    """On etcd an operator recovers the store. On SQLite a cell must notice, though no run has moved since."""
    cli, folder = site.cli, site.folder
    async with mesh(folder, site.address) as cells:
        admin = cells.client
        await cells.add("a", lease=2)
        kept = (await cells.run(chain(step()))).id
        erased = (await cells.run(chain(step()), {"name": "Ada"}, correlation="customer-4711", key="k")).id
        await admin.send("orders-customer-4711", "for Ada")
        await archived(cells, kept, erased)
        await admin.add_caller("gone", scopes=["admin"])
        await admin.save_person("ann", roles=["finance"])
        await admin.publish(flow("lax"))
        await admin.save_schedule("dropped", "x", "@yearly")
        await admin.save_remote("first", **FAR, default=True)
        cli("retention", "set", "--finished-run-days", 30)
        site.follow("Back up {}")

        cli("retention", "hold", "case-1", kept)
        await admin.remove_caller("gone")
        await admin.remove_person("ann")
        await admin.add_caller("new")
        await admin.save_person("bob", roles=["finance"])
        await admin.save_person("bob", roles=["sales"])
        await admin.publish(flow("strict"))
        await admin.remove_schedule("dropped")
        await admin.save_schedule("added", "x", "@yearly")
        await admin.save_remote("second", **FAR, default=True)
        assert (
            await admin.erase(correlation="customer-4711", inboxes=["orders-customer-4711"])
        ).messages == 1
        set_, log = await everything(admin), (await admin.admin_log()).records

    site.restore()
    if site.etcd:
        assert "Took back 12 admin records" in site.follow("Recover").stdout
    async with mesh(folder, site.address) as cells:
        await cells.add("a")
        admin, storage = cells.client, cells.storage
        assert await everything(admin) == set_
        assert [each.id for each in (await admin.admin_log()).records if each.act != "recover"] == [
            each.id for each in log
        ]
        assert [item.value.decode().rpartition("/")[2] async for item in scan(storage.store, "agenda/")] == [
            "added"
        ]
        assert (await storage.journal(erased)).redacted and (await admin.get(erased)).correlation is None
        assert not (await admin.runs(correlation="customer-4711")).runs
        assert not [
            item for each in (keys.INBOXES, keys.START_KEYS) async for item in scan(storage.store, each)
        ]

        policy, _ = await retention_policy.read(storage)
        await retention.sweep(storage, policy.windows, clock.now() + 31 * DAY)
        assert [run.id for run in (await admin.runs()).runs] == [kept]
        await export_all(storage, file := io.BytesIO(), storage.ledger_key())
        found = audit(io.BytesIO(file.getvalue()), storage.trust, None)
        assert (found.verdict, [each.run for each in found.removed]) == ("complete", [erased])


@pytest.fixture
def backup(tmp_path):
    """Takes a snapshot when it is first called, and puts that back from then on."""
    store, file = tmp_path / "home/store.db", tmp_path / "backup.db"
    return lambda: copy_store(file, store) if file.exists() else copy_store(store, file)


async def recovered(folder):
    async with process(folder) as admin:
        done = await recovery.recover(admin.storage, print)
        assert await faults(admin) == []
        return names(await admin.callers()), list(done.refused.values())


@pytest.mark.parametrize("granted", ["before the snapshot", "after it"])
async def test_hiding_the_copy_of_a_removal_brings_no_caller_back(tmp_path, backup, granted):
    async with process(tmp_path) as admin:
        if granted == "after it":
            backup()
        await admin.add_caller("gone")
        if granted != "after it":
            backup()
        shutil.copytree(blobs := tmp_path / "home/blobs", tmp_path / "earlier")
        await admin.remove_caller("gone")
    shutil.rmtree(blobs)
    (tmp_path / "earlier").rename(blobs)
    backup()
    callers, [cause] = await recovered(tmp_path)
    assert callers == [] and "so it was removed" in cause


async def test_a_copy_that_one_recovery_missed_is_not_taken_by_the_next(tmp_path, backup):
    async with process(tmp_path) as admin:
        backup()
        await admin.add_caller("gone")
    shutil.rmtree(tmp_path / "home/marks")
    (blobs := tmp_path / "home/blobs").rename(tmp_path / "hidden")
    backup()
    assert await recovered(tmp_path) == ([], [])
    shutil.copytree(tmp_path / "hidden", blobs, dirs_exist_ok=True)
    assert await recovered(tmp_path) == ([], [])


@pytest.mark.parametrize("how", ["changed", "encrypted anew", "of another store"])
async def test_a_copy_that_the_mesh_did_not_make_for_this_store_is_refused(tmp_path, backup, how):
    home, blobs = Home(tmp_path / "home"), tmp_path / "home/blobs"
    async with process(tmp_path) as admin:
        backup()
        keyring, ours = admin.storage.keyring, admin.storage.id
    other = configure(store=str(tmp_path / "other.db")) if how == "of another store" else configure()
    async with connected(home, other) as storage:
        await LocalClient(storage).add_caller("forged")
    (blobs / "admin" / storage.id).rename(blobs / "admin" / ours)
    [file] = (blobs / "admin" / ours).glob("admin/*/*")
    name, data = str(file.relative_to(blobs)), file.read_bytes()
    if how == "changed":
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif how == "encrypted anew":  # That takes only a public key.
        content = keyring.decrypt(name, data).replace(b"generation\x00", b"generation\x01")
        file.write_bytes(keyring.encrypt(None, name, content, Envelope.decode(data, name).clear))
    backup()
    callers, [cause] = await recovered(tmp_path)
    assert callers == [] and name in cause


async def test_copies_are_encrypted_and_keep_no_value_that_was_replaced_or_removed(tmp_path):
    async with process(tmp_path) as admin:
        await admin.publish(flow("lax"))
        await admin.save_person("treasurer", roles=["finance"])
        for customer in ("customer-1", "customer-2"):
            await admin.save_schedule("nightly", "x", "@daily", input={"for": customer})
        assert sum("values" in file.parts for file in copies(tmp_path)) == 3
        await admin.remove_schedule("nightly")
    assert sum("values" in file.parts for file in copies(tmp_path)) == 2
    for file in copies(tmp_path):
        assert not [
            word for word in (b"treasurer", b"nightly", b"lax") if word in file.read_bytes() + bytes(file)
        ]


async def test_a_rotation_of_the_level_keys_reaches_the_copies(tmp_path):
    async with process(tmp_path) as admin:
        await admin.add_caller("early")
        await level_rotation.rotate(Home(tmp_path / "home"), admin.storage, None)
        wrapped = [Envelope.decode(file.read_bytes(), "").wrapped for file in copies(tmp_path)]
        assert len(wrapped) == 2 and all(map(admin.storage.keyring.is_current, wrapped))


async def test_a_cell_makes_the_copy_that_an_admin_could_not(tmp_path, backup, monkeypatch, caplog):
    async def away(name, data):
        raise Unavailable("the blob store is away")

    async with process(tmp_path) as admin:
        backup()
        monkeypatch.setattr(admin.storage.blobs.direct, "put", away)
        await admin.add_caller("late")
    assert "has no copy" in caplog.text and not copies(tmp_path)
    async with process(tmp_path) as cell:

        async def is_copied():
            return not (await cell.store.range(keys.UNCOPIED)).items

        copying = asyncio.create_task(admin_copies.keep_copying(cell.storage, None))
        await until(is_copied)
        copying.cancel()
    backup()
    assert await recovered(tmp_path) == (["late"], [])


async def test_a_cleared_cell_takes_back_what_a_lower_one_could_not(tmp_path, backup):
    @asynccontextmanager
    async def joined(level):
        async with connected(Home(tmp_path / "home"), configure(), level) as storage:
            await recovery.before_joining(storage, level)
            yield LocalClient(storage)

    async with process(tmp_path) as admin:
        backup()
        await admin.publish(
            document("high", metadata={"placement": {"clearance": "secret"}}, go={"type": "parallel"})
        )
        await admin.add_caller("low")
    backup()
    async with joined("public") as low:
        assert names(await low.callers()) == ["low"]
    async with process(tmp_path) as admin:
        assert await admin.definitions(all=True) == []
    async with joined("secret") as high:
        assert names(await high.definitions(all=True)) == ["high"]


async def test_what_a_key_did_before_it_was_revoked_comes_back_with_the_revocation(tmp_path, backup):
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")
    async with process(tmp_path) as admin:
        await admin.add_caller("gone")
        backup()
        edge = Signer.of_cell(Home(tmp_path / "home").cell_identity("edge"))
        admin.storage.signer = lambda: edge
        await admin.remove_caller("gone")
        await admin.add_caller("early")
        size = (await sequencer.checkpoint(admin.storage, admin.storage.ledger_key())).size
        await admin.add_caller("stolen")
    cli("revoke", "cell", "edge", "--since", size)
    shutil.rmtree(tmp_path / "home/revoked")
    backup()
    [cause] = cli.json("recover", status=1)["refused"].values()
    async with process(tmp_path) as admin:
        assert "revoked" in cause and names(await admin.callers()) == ["early"] and await faults(admin) == []


async def test_processes_that_recover_at_once_ask_for_no_replaced_act_to_be_repeated(tmp_path, backup):
    async with process(tmp_path) as admin:
        await admin.add_caller("kept")
        backup()
        await admin.add_caller("gone")
        await admin.remove_caller("gone")
    backup()
    async with connected(Home(tmp_path / "home"), configure()) as storage:
        slow, quick = AdminRecovery(storage), AdminRecovery(storage)
        await slow.load()
        commit = storage.store.commit

        async def overtaken(*given):
            storage.store.commit = commit
            revision = await commit(*given)
            await quick.load()
            await quick.finish(1)
            return revision

        storage.store.commit = overtaken
        await slow.finish(1)
    assert (len(slow.taken), len(quick.taken), slow.refused, quick.refused) == (1, 1, {}, {})


async def test_roles_that_an_enrolment_took_stay_taken(tmp_path, backup):
    home = Home(tmp_path / "home")
    async with process(tmp_path) as admin:
        old, new = (parse(home.enroll(Purpose.PERSON, "ann", roles=roles)) for roles in (["finance"], []))
        backup()
        await directory.recertify(admin.storage, new)
    backup()
    await recovered(tmp_path)
    async with process(tmp_path) as admin:
        assert await directory.certified_roles(admin.store, old) == ()


async def test_the_api_waits_for_the_recovery(tmp_path, monkeypatch):
    recovering, may_end, before_joining = asyncio.Event(), asyncio.Event(), recovery.before_joining

    async def slowly(*given):
        recovering.set()
        await may_end.wait()
        await before_joining(*given)

    monkeypatch.setattr(recovery, "before_joining", slowly)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    serving = asyncio.create_task(Server(Home(tmp_path / "home"), configure(listen=address)).serve())
    async with aiohttp.ClientSession(f"http://{address}") as http:

        async def status(path):
            async with http.get(path) as answer:
                return answer.status

        async def is_ready():
            return await status("/readyz") == 200

        await recovering.wait()
        assert [await status("/healthz"), await status("/v1/runs")] == [200, 503]
        may_end.set()
        await until(is_ready)
        assert await status("/v1/runs") == 401
    serving.cancel()
    await asyncio.wait([serving])


async def test_retention_deletes_nothing_from_a_store_that_has_lost_a_hold(tmp_path, backup):
    async with process(tmp_path) as admin:
        root = Home(tmp_path / "home").root_key("test")
        policy = await retention_policy.publish(
            admin.storage, root, retention_policy.Retention(finished_run_days=1)
        )
    backup()
    async with process(tmp_path) as admin:
        await retention_policy.place_hold(
            admin.storage, root, "case", retention_policy.LegalHold(since=0, placed=1)
        )
    backup()
    async with process(tmp_path) as admin:
        with pytest.raises(Unavailable, match="was restored"):
            await retention.sweep(admin.storage, policy.windows, clock.now())
        with pytest.raises(cellmesh.Unavailable, match="was restored"):
            await admin.erase(correlation="customer-4711")


async def test_a_redaction_and_an_erasure_of_runs_that_were_not_archived_are_done_again(tmp_path, backup):
    sends = (
        "nodes: {tell: {type: service_call, service: messaging, op: send, input: {agent: a, message: hi}}}"
    )
    async with upkept(tmp_path) as embedded:
        runs = [(await embedded.run(sends, label=label)).id for label in ("redacted", "erased", "kept")]
        backup()
        await embedded.client.erase(label="erased")
    Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")("redact", runs[0])
    backup()
    async with upkept(tmp_path) as embedded:
        assert [(await embedded.client.get(run)).label for run in runs] == [None, None, "kept"]
        assert [bool((await embedded.storage.journal(run)).redacted) for run in runs] == [True, True, False]
        assert len(await embedded.keys(keys.INBOXES)) == 1 and (await embedded.audit()).verdict == "complete"
