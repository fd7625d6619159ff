"""Timestamps and cosignatures, from parties that we did not write."""

import asyncio
import base64
import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from aiohttp import web
from msgspec.structs import replace

from cellmesh import Attesters, ConfigError, verify
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import attesting, export, outside_calls
from cellmesh.coordinator.ledger.settings import LedgerSettings
from cellmesh.coordinator.runs import attestations, clock
from cellmesh.coordinator.runs.background import turn_key
from cellmesh.journal.attestations import statements_of
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.checkpoints import origin, verifier_key
from cellmesh.journal.cosignatures import WitnessKey
from cellmesh.journal.keys import Key
from cellmesh.journal.store.contract import Delete
from tests.coordinator.ledger.test_ledger import queue
from tests.support.attesters import authority, certify, openssl, witness
from tests.support.cli import Cli
from tests.support.journals import write_bundle
from tests.support.runs import until
from tests.support.upkeep import upkept

STRANGER = verifier_key("stranger", Key.generate().public)


def now():
    return datetime.now(UTC)


def ledger_key(mesh):
    return verifier_key(origin(mesh.storage.trust.mesh), ledger_identity(mesh.home).key.public)


async def attest(mesh, **settings):
    """Also waits until the mesh's cell has heard of it."""
    done = await attesting.attest(
        mesh.storage, ledger_identity(mesh.home), msgspec.convert(settings, LedgerSettings)
    )
    latest = await mesh.store.get(attestations.LATEST)
    await until(lambda: mesh.client._cell.storage.attestation == (latest and latest.value))
    return done


async def exported(mesh, **settings):
    file = io.BytesIO()
    await export.export_all(
        mesh.storage, file, ledger_identity(mesh.home), msgspec.convert(settings, LedgerSettings)
    )
    return file.getvalue()


@pytest.fixture
async def tsa(tmp_path):
    async with authority(tmp_path / "tsa") as tsa:
        yield tsa


async def test_timestamps_prove_between_which_times_a_run_ended(mesh, tsa):
    async def checked(run, roots=(tsa.root,)):
        attesters = Attesters(authorities=[each.read_bytes() for each in roots])
        report = verify(await mesh.client.export(run), mesh.home.trust(), attesters=attesters)
        return report.verdict, report.runs[0].ended

    first, began = await mesh.echo(), now()
    assert (await checked(first))[0] == "unproven"
    assert (await attest(mesh, timestamps=[tsa.url])).faults == ()
    ran, second, ended = now(), await mesh.echo(), now()
    done, stamped = await attest(mesh, timestamps=[tsa.url]), now()

    (tsa.folder / "text").write_text(done.latest.note.partition("\n\n")[0] + "\n")
    [statement] = statements_of(await attestations.get(mesh.storage, mesh.client._cell.storage.attestation))
    (tsa.folder / "reply").write_bytes(statement.data)
    assert b"OK" in openssl(tsa.folder, "ts", "-verify", "-data", "text", "-in", "reply", "-CAfile", tsa.root)

    slack = timedelta(seconds=2.5)  # The authority's accuracy, and its whole seconds.
    (_, early), (verdict, late) = await checked(first), await checked(second)
    assert early.after is None and began < early.before <= ran + slack
    assert verdict == "complete" and not late.disputed
    assert began - slack <= late.after < ran < ended < late.before <= stamped + slack
    attesters = Attesters(authorities=[tsa.root.read_bytes()])
    found = audit(io.BytesIO(await mesh.exported()), mesh.home.trust(), None, attesters=attesters)
    assert (found.verdict, found.ended) == ("complete", {first: early, second: late})

    other = certify(tsa.folder, "other")
    verdict, times = await checked(second, [other])
    assert (verdict, times.after, times.before) == ("unproven", None, None)
    await mesh.echo()
    assert "no timestamp" in (await mesh.audit(attesters=attesters)).problem


async def test_a_statement_cannot_be_moved_to_another_run_or_changed(mesh, tsa):
    old = await mesh.echo()
    await attest(mesh, timestamps=[tsa.url])
    new = await mesh.echo()
    await attest(mesh, timestamps=[tsa.url])
    [earlier], [journal] = [read_bundle(await mesh.client.export(each)) for each in (old, new)]
    attesters = Attesters(authorities=[tsa.root.read_bytes()])

    def checked(**changes):
        bundle = write_bundle([replace(journal, anchor=replace(journal.anchor, **changes))])
        return verify(bundle, mesh.home.trust(), attesters=attesters)

    [(statement, proof)], [(stale, _)] = journal.anchor.before, earlier.anchor.before
    assert checked(before=earlier.anchor.before).problem.rule == "time"
    assert checked(before=((statement._replace(data=stale.data), proof),)).verdict == "unproven"
    assert checked(after=journal.anchor.after + b"\0").problem.rule == "time"
    honest, data = attesters.proof(mesh.storage.trust.mesh, statement), statement.data
    for at in range(0, len(data), 3):
        damaged = statement._replace(data=data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert attesters.proof(mesh.storage.trust.mesh, damaged) in (None, honest)


async def test_a_run_that_a_wrong_clock_dated_is_disputed(mesh, tsa, monkeypatch):
    await attest(mesh, timestamps=[tsa.url])
    real = clock.now
    with monkeypatch.context() as patch:
        for owner in clock, mesh.client._cell.storage.clock:
            patch.setattr(owner, "now", lambda: real() + 3_600_000)
        run = await mesh.echo()
    data, attesters = (
        await exported(mesh, timestamps=[tsa.url]),
        Attesters(authorities=[tsa.root.read_bytes()]),
    )
    assert audit(io.BytesIO(data), mesh.home.trust(), None, attesters=attesters).ended[run].disputed


async def test_a_party_that_fails_is_named_and_holds_nothing_up(mesh, tsa, monkeypatch):
    async def fault(**response):
        async def answer():
            return web.Response(**response) if response else await asyncio.Future()

        tsa.answer = answer
        [found] = (await attest(mesh, timestamps=[tsa.url.replace("//", "//user:hidden@")])).faults
        assert "hidden" not in found
        return found

    await attest(mesh, timestamps=[tsa.url])
    kept = mesh.client._cell.storage.attestation
    assert "answers another request" in await fault(body=tsa.last)
    assert "not an RFC 3161 response" in await fault(text="<html>")
    assert "refuses the request" in await fault(body=bytes.fromhex("30053003020102"))
    assert "status 302" in await fault(status=302, headers={"Location": "/tsr"})
    assert "over 16,384 bytes" in await fault(body=bytes(16_385))
    silent = asyncio.create_task(fault())
    await mesh.echo(), await mesh.checkpoint()
    assert not silent.done()
    silent.cancel()
    monkeypatch.setattr(outside_calls, "CALL_SECONDS", 0.05)
    assert "does not answer" in await fault()
    assert mesh.client._cell.storage.attestation == kept


@pytest.mark.tampers
async def test_a_witness_follows_a_growing_ledger_and_refuses_one_that_was_rolled_back(tmp_path):
    def audited(data, key=None, since=None):
        attesters = Attesters(witnesses=[key or outsider["key"]])
        return audit(io.BytesIO(data), trust, None, attesters=attesters, witnessed_since=since)

    backup = str(tmp_path / "backup.db")
    async with upkept(tmp_path) as mesh:
        key, trust = ledger_key(mesh), mesh.home.trust()
    async with witness(tmp_path / "witness", key) as outsider:
        async with upkept(tmp_path) as mesh:
            run, began = await mesh.echo(), now()
            old = await exported(mesh, witnesses=[outsider])
            with (
                closing(sqlite3.connect(mesh.home.store_address)) as live,
                closing(sqlite3.connect(backup)) as copy,
            ):
                live.backup(copy)
            for _ in range(3):
                await mesh.echo()
                assert (await attest(mesh, witnesses=[outsider])).faults == ()
            found = audited(await exported(mesh, witnesses=[outsider]), since=began - timedelta(seconds=1))
            assert found.verdict == "complete" and began < found.ended[run].before
            assert "has not cosigned" in audited(old, STRANGER).problem

            [journal] = read_bundle(await mesh.client.export(run))
            [(statement, proof)] = journal.anchor.before
            backdated = statement._replace(data=statement.data[:4] + (1).to_bytes(8) + statement.data[12:])
            forged = write_bundle(
                [replace(journal, anchor=replace(journal.anchor, before=((backdated, proof),)))]
            )
            report = verify(forged, trust, attesters=Attesters(witnesses=[outsider["key"]]))
            assert (report.verdict, report.problem.rule) == ("invalid", "time")

            # Across a tile, and also once the mesh has forgotten which size the witness has.
            for first, last in (0, 1), (1, 4), (4, 5), (5, 20), (20, 300):
                await queue(mesh, range(first, last))
                if last == 20:
                    await mesh.store.commit([Delete(attestations.LATEST)])
                assert (await attest(mesh, witnesses=[outsider])).faults == ()
            [fault] = (await attest(mesh, witnesses=[outsider | {"key": STRANGER}])).faults
            assert "another key" in fault

        (tmp_path / "home/store.db").unlink()
        async with upkept(tmp_path, backup) as mesh:
            [fault] = (await attest(mesh, witnesses=[outsider])).faults
            assert "it was rolled back" in fault
            assert (await mesh.audit()).verdict == "complete"
            for data in await exported(mesh, witnesses=[outsider]), await mesh.exported():
                assert "has not cosigned" in audited(data).problem
            assert "would look the same" in audited(old, since=now()).problem
            await queue(mesh, range(1000, 1400))
            [fault] = (await attest(mesh, witnesses=[outsider])).faults
            assert "does not continue" in fault


async def test_a_serving_cell_attests_by_itself_and_when_a_command_asks(tmp_path, tsa):
    async def cli(*arguments, **options):
        return await asyncio.to_thread(commands, *arguments, **options)

    async with upkept(tmp_path) as mesh:
        commands, root = Cli(tmp_path, CELLMESH_HOME=mesh.home.path), mesh.home.root_public_file
        key = (await cli("checkpoint", "--verifier-key")).stdout.strip()
        async with witness(tmp_path / "witness", key) as outsider:
            settings = {"ledger": {"timestamps": [tsa.url], "witnesses": [outsider]}}
            (tmp_path / "cell.json").write_text(json.dumps(settings))
            with commands.spawn("cell", "--config", "cell.json", "--listen", "127.0.0.1:0") as cell:
                await until(lambda: mesh.client._cell.storage.attestation)
                run = await mesh.echo()
                await cli("export", "--all", "-o", "period")
                await asyncio.to_thread(cell.signal, 15)
            assert await mesh.store.get(turn_key(attesting.TURN)) is None
            assert "give that config" in (await cli("checkpoint", status=1)).stderr
            note = (await cli("checkpoint", "--config", "cell.json")).stdout
        assert "\n— witness.example/one " in note
        (tmp_path / "run").write_bytes(await mesh.client.export(run))
    (tmp_path / "keys").write_text(f"\ufeff# Ours\r\n{outsider['key']}\r\n")
    trusted = "--root", root, "--timestamp-root", tsa.root, "--witness"
    assert (
        "ended between" in (await cli("verify", "run", *trusted, outsider["key"], "--report", "page")).stdout
    )
    assert "prove that it ended between" in (tmp_path / "page").read_text()
    audited = await cli("audit", "period", *trusted, "keys", "--table", "runs.json")
    assert f"{run} ended between" in audited.stdout
    [row] = json.loads((tmp_path / "runs.json").read_text())
    assert row["ended_after"] and row["ended_before"]
    late = await cli("audit", "period", *trusted, "keys", "--witnessed-since", "9000-01-01", status=1)
    assert "would look the same" in late.stdout


def test_a_key_or_address_that_cannot_be_used_is_refused():
    name, id, data = STRANGER.split("+", 2)
    as_published = f"{name}+{WitnessKey.from_text(STRANGER).id.hex()}+"
    as_published += base64.b64encode(b"\4" + base64.b64decode(data)[1:]).decode()
    assert WitnessKey.from_text(as_published) == WitnessKey.from_text(STRANGER)
    for ledger, words in (
        ({"timestamps": ["tsa.example"]}, "must be like https://"),
        ({"witnesses": [{"url": "https://w.example", "key": data}]}, "NAME\\+ID\\+KEY"),
        ({"witnesses": [{"url": "https://w.example", "key": f"other+{id}+{data}"}]}, "damaged"),
    ):
        with pytest.raises(ConfigError, match=words):
            configure(ledger=ledger)
    with pytest.raises(ValueError, match="PEM or DER"):
        Attesters(authorities=[b"no certificate"])
