"""What an audit makes of admin records, and of runs that retention removed."""

import asyncio
import io
import json
import re
import shutil
import sqlite3
import time
from contextlib import closing
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.controls.names import DETAIL_KEYS
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.core.ids import time_of
from cellmesh.coordinator.ledger import admin_log, sequencer
from cellmesh.coordinator.lifecycle import retention, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import DAY, POLICY, LegalHold, Retention
from cellmesh.coordinator.runs import clock, keys
from cellmesh.journal.admin import Act
from cellmesh.journal.encoding import encode
from cellmesh.journal.keys import Key
from cellmesh.journal.ledger import LeafKind
from cellmesh.journal.periods import MAGIC, Part, framed, read_parts
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Delete, Put
from tests.support.cli import Cli
from tests.support.upkeep import upkept


@pytest.fixture
async def mesh(tmp_path):
    async with upkept(tmp_path) as mesh:
        mesh.root = mesh.home.root_key("test")
        yield mesh


def faults(found):
    assert found.verdict == ("invalid" if found.admin_faults else "complete"), found
    return [each.fault for each in found.admin_faults]


def later(days):
    return clock.now() + days * DAY


async def test_a_removal_on_a_cell_with_a_slow_clock_is_still_reported_after_the_addition(mesh, tmp_path):
    now = time.time_ns
    with patch("time.time_ns", lambda: now() + 20 * 10**9):
        await mesh.client.save_person("ann", roles=["finance"])
    await mesh.client.remove_person("ann")
    (export := tmp_path / "mesh.export").write_bytes(await mesh.exported())
    ran = await asyncio.to_thread(Cli(tmp_path), "audit", export, "--root", mesh.home.path / "root.pub")
    assert re.findall(r"^admin .* (\w+_person) ann", ran.stdout, re.MULTILINE) == [
        "add_person",
        "remove_person",
    ]
    newest = await mesh.client.admin_log(limit=1)
    older = await mesh.client.admin_log(limit=1, cursor=newest.cursor)
    assert [each.act for each in newest.records + older.records] == ["remove_person", "add_person"]
    found = await asyncio.to_thread(
        Cli(tmp_path).json, "audit", export, "--root", mesh.home.path / "root.pub"
    )
    assert [each["act"] for each in found["admin"]] == ["add_person", "remove_person"]


async def test_a_record_that_is_dropped_changed_or_invented_in_the_export_is_caught(mesh):
    await mesh.client.save_person("ann", roles=["finance"])
    await mesh.client.remove_person("ann")
    parts = [(part, b"".join(data)) for part, data in read_parts(io.BytesIO(await mesh.exported()))]
    added, removed = (data for part, data in parts if part is Part.ADMIN)

    def judged(*records):
        rest = [framed(*each) for each in parts if each[0] is not Part.ADMIN]
        data = b"".join([MAGIC, *rest, *(framed(Part.ADMIN, each) for each in records), framed(Part.END)])
        return audit(io.BytesIO(data), mesh.home.trust(), None)

    invented = admin_log.signed(mesh.home.signer(), Act.ADD_PERSON, "bob", tenant="default")
    assert faults(judged(removed, added, added)) == []
    assert [each.act for each in judged(removed, added, added).admin] == ["add_person", "remove_person"]
    assert faults(judged(removed)) == ["dropped"]
    assert faults(judged(added.replace(b"finance", b"kitchen"), removed)) == ["dropped", "invented"]
    assert faults(judged(added[:-64] + bytes(64), removed)) == ["untrusted"]
    assert faults(judged(added, removed, invented, b"junk")) == ["invented", "invented"]


@pytest.mark.tampers
async def test_so_is_one_in_the_store_even_with_a_leaf(mesh):
    storage, cell = mesh.storage, Signer.of_cell(mesh.home.cell_identity("edge"))
    await mesh.client.save_person("ann")
    kept = await mesh.checkpoint()
    await mesh.store.commit([Delete(*await mesh.keys(keys.ADMIN))])
    unlisted, *_ = admin_log.writes(storage, admin_log.signed(cell, Act.ADD_PERSON, "bob"))
    await mesh.store.commit([unlisted])
    for signer, act in ((replace(cell, key=Key.generate()), Act.ADD_PERSON), (cell, Act.LIFT_HOLD)):
        await mesh.store.commit(admin_log.writes(storage, admin_log.signed(signer, act, "eve")))
    found = await mesh.audit(kept)
    assert faults(found) == ["dropped", "invented", "untrusted", "untrusted"] and found.admin == []
    assert "only the root may sign" in found.admin_faults[-1].message
    assert [bool(each.problem) for each in (await mesh.client.admin_log()).records] == [True, True, False]


async def test_a_removal_is_judged_by_the_policy_that_was_on_record(mesh):
    async def removed(days):
        run = await mesh.echo()
        await retention.sweep(mesh.storage, Retention(finished_run_days=1), later(days))
        return run

    await removed(2)
    await retention_policy.publish(mesh.storage, mesh.root, Retention(finished_run_days=30))
    await removed(2)
    good = await removed(31)
    await retention_policy.publish(mesh.storage, mesh.root, Retention(finished_run_days=1))
    found = await mesh.audit()
    assert found.verdict == "invalid" and found.missing == []
    assert [each.objection for each in found.removed] == [
        "the recorded policy kept runs for ever",
        "it had ended 2 days before, and the recorded policy kept runs for 30",
        None,
    ]
    assert (found.removed[2].run, found.removed[2].tenant) == (good, "default")
    assert (await mesh.audit(now=clock.now())).removed[2].objection == "its removal is dated in the future"


async def test_a_ledger_that_is_behind_makes_no_removal_look_wrong(mesh, monkeypatch):
    monkeypatch.setattr(sequencer, "LEAVES_PER_PAGE", 1)
    await mesh.echo()
    for days in (1, None):
        await retention_policy.publish(mesh.storage, mesh.root, Retention(finished_run_days=days))
        await retention.sweep(mesh.storage, Retention(finished_run_days=days), later(2))
    found = await mesh.audit()
    assert (found.verdict, len(found.removed), found.admin[0].leaf) == ("complete", 1, 3)


async def test_a_removal_cannot_pass_for_one_of_format_1(mesh):
    run = await mesh.echo()
    await retention.sweep(mesh.storage, Retention(finished_run_days=1), later(2))
    old = encode({"v": 1, "run": run, "kind": "removal", "time": clock.now()})
    await mesh.store.commit([Put(keys.leaf(run, LeafKind.REMOVAL), old)])
    assert (await mesh.audit()).verdict == "invalid"
    await mesh.store.commit(
        admin_log.writes(mesh.storage, admin_log.signed(mesh.home.signer(), Act.UPGRADE, ""))
    )
    found = await mesh.audit()
    assert (found.verdict, found.removed[0].judged) == ("complete", False)


@pytest.mark.tampers
async def test_a_legal_hold_stops_retention_and_erasure_and_a_removal_despite_it_is_a_finding(mesh):
    storage, a_day = mesh.storage, Retention(finished_run_days=1)
    named, free = await mesh.echo(correlation="customer"), await mesh.echo()
    await retention_policy.place_hold(storage, mesh.root, "case-1", LegalHold(frozenset([named]), placed=1))
    await retention_policy.publish(storage, mesh.root, a_day)
    await retention_policy.place_hold(storage, mesh.root, "case-2", LegalHold(since=clock.now(), placed=1))
    recent = await mesh.echo()
    await retention.sweep(storage, a_day, later(2))
    assert [each.id for each in (await mesh.client.runs()).runs] == [recent, named]
    erased = await mesh.client.erase(correlation="customer")
    assert not (erased.complete or erased.runs) and "legal hold 'case-1'" in erased.left[0]

    await retention_policy.lift_hold(storage, mesh.root, "case-2")
    await mesh.store.commit([Delete(POLICY)])
    await retention.sweep(storage, a_day, later(2))
    objections = {each.run: each.objection for each in (await mesh.audit()).removed}
    assert objections == {named: "the legal hold 'case-1' covered it", free: None, recent: None}


def test_the_roots_commands_are_recorded_and_grants_outlast_a_revocation_made_after_them(tmp_path):
    cli = Cli(tmp_path)
    cli("enroll", "--cell", "edge", "--clearance", "internal", "--out", "edge")
    edge = ("--home", "edge", "--store", cli.home / "store.db")
    cli("admin", "callers", "add", "early", *edge)  # This home also brings the record of its enrolment.
    size = cli.json("checkpoint")["size"]
    cli("admin", "people", "add", "late", "--role", "finance", *edge)
    cli("retention", "set", "--start-key-days", 9)
    cli("rotate", "root")
    revoked = cli.json("revoke", "cell", "edge", "--since", size)
    assert revoked["grants"] == {"kept": 1, "lapsed": ["person late"]}
    assert "A revoked root signed the retention policy" in cli("revoke", "root").stderr
    cli("retention", "set", "--start-key-days=9", "--message-id-days=9", "--finished-run-days=forever")
    assert [(each["name"], each["clearance"]) for each in cli.json("admin", "callers", "list")] == [
        ("early", "internal")
    ]

    (tmp_path / "w.json").write_text(
        json.dumps({"cellmesh": 1, "metadata": {"name": "w"}, "nodes": {"go": {"type": "parallel"}}})
    )
    run = cli.json("run", "w.json")["run"]
    cli("retention", "hold", "case-1", run)
    assert "legal hold 'case-1'" in cli("redact", run, status=2).stderr
    cli("retention", "lift", "case-1")
    cli("redact", run)
    assert "NOT PROVEN" in cli("admin", "log", "--subject", "late").stdout
    cli("export", "--all", "-o", "all")
    found = cli.json("audit", "all", "--root", cli.home / "root.pub", status=1)
    assert " ".join(each["act"] for each in found["admin"]) == (
        "enroll add_caller adopt set_retention rotate_key revoke rotate_key revoke rotate_key "
        "set_retention "
        "place_hold lift_hold redact"
    )
    assert {key for each in found["admin"] for key in each["detail"]} <= set(DETAIL_KEYS)
    assert [(each["fault"], each["leaf"]) for each in found["admin_faults"]] == [("untrusted", size)]


@pytest.fixture
async def restored(tmp_path):
    """To before a revocation. With a run of the backup, one sealed since, and one sealed too late."""
    cli, store = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home"), tmp_path / "home/store.db"

    def copy(source, target):
        with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
            one.backup(other)

    async with upkept(tmp_path) as mesh:
        await mesh.client.save_person("ann", roles=["finance"])
        before = await mesh.echo()
        await mesh.checkpoint()
        copy(store, tmp_path / "backup.db")
        sealed = await mesh.echo()
        await mesh.checkpoint()
        too_late = await mesh.echo()
        await mesh.archive()
    cli("rotate", "cell", "local")
    cli("revoke", "cell", "local", "--retired", "--since", 5)
    copy(tmp_path / "backup.db", store)
    return cli, before, sealed, too_late


def without_the_root(cli):
    """The options for a home that has only a cell's key and the ledger's."""
    lacking = shutil.ignore_patterns("root.key", "records", "revoked", "store.db*", "blobs")
    home = shutil.copytree(cli.home, cli.folder / "cell", ignore=lacking)
    return {
        "CELLMESH_HOME": home,
        "CELLMESH_STORE": cli.home / "store.db",
        "CELLMESH_BLOBS": cli.home / "blobs",
    }


@pytest.mark.parametrize("home", ["root", "cell"])
def test_a_cell_that_recovers_by_itself_takes_back_what_a_revoked_key_had_sealed(restored, home):
    cli, *_ = restored
    assert "restored from a backup" in cli("revoke", "cell", "local", "--retired", status=None).stderr
    cli("resume", env=without_the_root(cli) if home == "cell" else {}, status=None)
    assert [each["name"] for each in cli.json("admin", "people", "list")] == ["ann"]
    cli("export", "--all", "-o", "all")
    found = cli.json("audit", "all", "--root", cli.home / "root.pub")
    assert (found["verdict"], found["runs"]) == ("complete", 2)


def test_a_changed_list_of_seals_vouches_for_nothing(restored):
    cli, *_ = restored
    [part] = cli.home.glob("blobs/admin/*/seals/*")
    part.write_bytes(b"\n" + part.read_bytes())
    done = cli.json("recover", env=without_the_root(cli), status=1)
    assert done["recovered"] == []
    assert "has not signed" in done["refused"][str(part.relative_to(cli.home / "blobs"))]


def test_a_restore_from_before_a_revocation_loses_no_run_and_locks_nobody_out(restored):
    cli, before, sealed, too_late = restored
    done = cli.json("recover", status=1)
    assert done["recovered"] == [sealed] and [too_late in name for name in done["refused"]] == [True]
    assert [each["name"] for each in cli.json("admin", "people", "list")] == ["ann"]
    cli("export", "--all", "-o", "all")
    found = cli.json("audit", "all", "--root", cli.home / "root.pub")
    acts = {each["act"]: each["detail"] for each in found["admin"]}
    assert (found["runs"], " ".join(acts)) == (2, "add_person adopt rotate_key revoke recover")
    assert time_of(before) <= acts["recover"]["since"] <= time_of(sealed)
    assert set(acts["recover"]) <= set(DETAIL_KEYS)
