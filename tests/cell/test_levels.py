"""Data keeps its level wherever a workflow puts it, and a lower key gets none of it."""

import json
import os
from contextlib import asynccontextmanager

import msgspec
import pytest

import cellmesh
from cellmesh.cell.client.operations import OPERATIONS
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.service.schedules.scheduler import Scheduler
from cellmesh.cli import reports
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs import clock, inboxes, keys
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import Put, scan
from tests.support.api import document
from tests.support.effects import EVERYONE, bench
from tests.support.markers import MARKER, marked, places_in
from tests.support.runs import opened, until
from tests.support.upkeep import upkept

SECRET = {"placement": {"clearance": "secret"}}
ECHO = document("echo", metadata={**SECRET, "output": "${{ input }}"}, go={"type": "parallel"})


def service(name, op, level=None, /, **given):
    node = {"type": "service_call", "service": name, "op": op, "input": given}
    return node | ({"placement": {"clearance": level}} if level else {})


@pytest.fixture
async def site(tmp_path):
    async with opened(tmp_path) as site:

        async def ended(flow, given=None, **options):
            return await site.finish((await site.client.start(flow, given, **options)).id)

        site.ended = ended
        yield site


@asynccontextmanager
async def holding(site, level):
    """The same store, for a process that has the keys up to this level."""
    async with connected(site.home, configure(), level) as storage:
        yield storage, LocalClient(storage)


async def test_a_step_takes_no_message_above_its_level_and_says_so(site, caplog):
    await site.ended(document(send=service("messaging", "send", "secret", agent="desk", message="plan")))
    await site.client.send("desk", "memo", clearance="internal")
    take, other = {"type": "inbox", "agent": "desk"}, {"type": "parallel", **SECRET}

    low = (await site.client.start(document(take=take, other=other))).id
    assert "passes over one that needs `placement.clearance: secret`" in (await site.step(low, "message")).why
    await until(lambda: "'take' passes over a message above its level" in caplog.text)
    await site.client.send("desk", "news")
    assert (await site.finish(low)).output["take"] == "news"
    for level, body in (("confidential", "memo"), ("secret", "plan")):
        cleared = document(take=take | {"placement": {"clearance": level}})
        assert (await site.ended(cleared)).output == {"take": body}
    with pytest.raises(cellmesh.Invalid, match="'top' is not a level of this mesh"):
        await site.client.send("desk", "lost", clearance="top")


async def test_an_object_is_seen_from_its_level_up(tmp_path):
    async with bench(tmp_path) as cell:

        def call(op, level, **given):
            return cell.service("storage", op, given, clearance=level)

        async def listed(level, **given):
            page = await call("list", level, **given)
            return [each["key"] for each in page["objects"]], page["next"]

        for key, level in (("a", None), ("b", "secret"), ("c", "internal"), ("d", "public")):
            await call("put", level, key=key, text=str(level))
        assert await listed(None) == (["a", "d"], None)
        assert await listed("secret", limit=3) == (["a", "b", "c"], "c")
        assert await listed("confidential", after="a") == (["c", "d"], None)
        assert not (await call("stat", "confidential", key="b"))["exists"]
        with pytest.raises(cellmesh.Rejected, match="no object 'b' at this step's level"):
            await call("get", None, key="b")
        await call("delete", None, key="b")
        assert (await call("get", "secret", key="b"))["text"] == "secret"

        for level in ("secret", None, "internal"):
            await call("put", level, key="a", text=str(level))
            assert (await call("get", "secret", key="a"))["text"] == str(level)
        assert not (await call("stat", None, key="a"))["exists"]
        await call("delete", "secret", key="a")
        assert not (await call("stat", "secret", key="a"))["exists"]


async def test_a_database_has_one_level(tmp_path):
    vault = {"sqlite": str(tmp_path / "vault.sqlite"), "allow": EVERYONE, "clearance": "secret"}
    async with bench(tmp_path, services={"databases": {"vault": vault}}) as cell:

        def sql(target, op, level):
            text = "create table t (n)" if op == "execute" else "select count(*) as n from t"
            return cell.service(target, op, {"sql": text, "params": None}, clearance=level)

        with pytest.raises(cellmesh.Rejected, match="built-in database holds only 'public' data"):
            await sql("data", "execute", "internal")
        await sql("data", "execute", None)
        await sql("data.vault", "execute", "secret")
        for target in ("data", "data.vault"):
            assert await sql(target, "query", "secret") == {"rows": [{"n": 0}]}
        for op in ("query", "execute"):
            with pytest.raises(cellmesh.Rejected, match="holds 'secret' data and this step is 'internal'"):
                await sql("data.vault", op, "internal")


async def test_an_endpoint_that_states_no_clearance_takes_only_the_lowest_level(tmp_path):
    shared = {"folder": str(tmp_path / "out"), "allow": EVERYONE}
    async with bench(tmp_path, services={"buckets": {"out": shared}}) as cell:
        with pytest.raises(
            cellmesh.Rejected, match=r"up to 'public' .* set `services.buckets.out.clearance`"
        ):
            await cell.service("storage.out", "put", {"key": "k", "text": "t"}, clearance="internal")
        assert not (tmp_path / "out").exists()
        await cell.service("storage.out", "put", {"key": "k", "text": "t"}, clearance="public")


async def test_a_higher_step_records_only_constant_metrics(site):
    assert (await site.ended(document(n=service("metrics", "count", "secret", name="n")))).error is None
    computed = service("metrics", "gauge", "internal", name="pay", value="${{ input }}")
    assert "metrics take only 'public' data" in (await site.ended(document(n=computed), 7)).error


async def test_the_catalog_lists_workflows_up_to_the_level_of_the_step(site):
    await site.client.publish(ECHO)
    steps = {level: service("catalog", "list", level, kind="workflows") for level in ("internal", "secret")}
    listed = (await site.ended(document(**steps))).output
    assert (listed["internal"], [each["name"] for each in listed["secret"]]) == ([], ["echo"])


async def test_a_schedule_is_left_to_those_who_are_cleared_and_never_starts_a_lower_run(site):
    client, soon = site.client, clock.now() // 1000 + 61
    await client.publish(ECHO)
    await client.save_schedule("often", "echo", "* * * * *", input={"mark": MARKER})
    async with holding(site, "confidential") as (storage, lower):
        await Scheduler(storage).fire(soon)
        assert await lower.schedules() == [] and not (await client.runs()).runs
        with pytest.raises(cellmesh.Misplaced, match="level 'secret'"):
            await lower.remove_schedule("often")
    await client.publish(document("echo", go={"type": "parallel"}))
    async with holding(site, "secret") as (storage, _):
        await Scheduler(storage).fire(soon)
    assert "save the schedule again" in (await client.schedules())[0].last.skipped
    assert not (await client.runs()).runs


async def test_a_restore_skips_the_due_times_of_schedules_that_it_cannot_read(site):
    await site.client.publish(ECHO)
    await site.client.save_schedule("often", "echo", "* * * * *")
    soon = clock.now() // 1000 + 61
    async with holding(site, "public") as (lower, _), holding(site, "secret") as (storage, _):
        await schedules.skip_to(lower.store, soon)
        await Scheduler(storage).fire(soon)
    assert "restored" in (await site.client.schedules())[0].last.skipped
    assert not (await site.client.runs()).runs


ANSWERED = {"get", "wait", "cancel"}
"""With the run's status, and none of its data."""
REQUIRED = {
    "node": "ask",
    "name": "n",
    "value": 1,
    "vote": "approved",
    "action": "retry",
    "file": "0" * 32,
    "address": "/nodes/ask",
}


async def test_no_operation_gives_a_lower_key_anything_of_a_run(site):
    ask = {"type": "human_approval", "approvers": ["clerk"], "title": "${{ input }}"}
    tags = {"label": marked("label"), "correlation": marked("key")}
    await site.client.save_person("clerk")
    ended = (await site.ended(ECHO, MARKER, **tags)).id
    live = (await site.client.start(document(metadata=SECRET, ask=ask), MARKER, **tags)).id
    handle = (await site.step(live, "approval")).handle

    async with holding(site, "confidential") as (_, lower):
        assert not (await lower.runs(label=tags["label"])).runs
        answered = set()
        for name, operation in sorted(OPERATIONS.items(), key=lambda each: each[0] == "cancel"):
            fields = msgspec.structs.fields(operation.request)
            named = {field.name for field in fields}
            for run in (ended, live) if named & {"run", "handle"} else ():
                known = REQUIRED | {"run": run, "handle": handle}
                given = {
                    each.name: known[each.name] for each in fields if each.required or each.name == "run"
                }
                request = operation.request(**given, **({"timeout": 0.01} if "timeout" in named else {}))
                try:
                    answer = await lower.acting_for("clerk").call(request)
                    if hasattr(answer, "__aiter__"):
                        answer = [each async for each in answer]
                except (cellmesh.Misplaced, cellmesh.Conflict) as refusal:
                    answer = str(refusal)
                    assert "level 'secret'" in answer or (name, run) == ("rerun", live), (name, answer)
                else:
                    answered.add(name)
                assert not places_in(repr(answer).encode()), name
    assert answered == ANSWERED | {"standing", "pause", "resume"}
    assert (await site.finish(live)).status == "cancelled"
    assert (await site.finish(ended)).output == MARKER


async def test_wait_prints_no_null_for_an_output_that_is_withheld_or_erased(site, capsys):
    run = await site.ended(ECHO, MARKER)
    async with holding(site, "public") as (_, lower):
        seen = await lower.wait(run.id)
    reports.result(seen, as_json=False)
    said = capsys.readouterr()
    assert not said.out and "completed" in said.err and "level 'secret'" in said.err
    assert reports.summary(seen).keys() == {"run", "status", "withheld"}

    async with holding(site, "secret") as (storage, cleared):
        await archive.rewrite(storage, run.id, lambda piece: piece.redacting(piece.seqs))
        reports.result(await cleared.wait(run.id), as_json=False)
    said = capsys.readouterr()
    assert not said.out and "output was redacted" in said.err


@pytest.mark.tampers
async def test_a_changed_or_swapped_ciphertext_is_refused(site):
    client, runs = site.client, []
    for name in ("one", "two"):
        await client.publish(document(name, go={"type": "parallel"}))
        await client.save_schedule(name, name, "0 0 1 1 *")
        await client.send("desk", name)
        runs.append((await site.ended(ECHO, name)).id)
    async with holding(site, "secret") as (storage, reader):
        store = storage.store

        async def messages():
            return [await inboxes.read(storage, item) async for item in scan(store, keys.INBOXES)]

        readers = {
            "journal/": lambda: reader.export(runs[0]),
            "data-key/": lambda: reader.export(runs[0]),
            "workflow/": reader.definitions,
            "schedule/": reader.schedules,
            keys.INBOXES: messages,
        }
        for prefix, read in readers.items():
            items = [item async for item in scan(store, prefix)]
            ours = next((item for item in items if runs[0] in item.key), items[0])
            other = next(item for item in items if item is not ours and runs[0] not in item.key)
            flipped = ours.value[:-20] + bytes([ours.value[-20] ^ 1]) + ours.value[-19:]
            for forged in (flipped, other.value, ours.value[:-1], json.dumps({"in": "clear"}).encode()):
                await store.commit([Put(ours.key, forged)])
                with pytest.raises(
                    (cellmesh.Conflict, cellmesh.StoreError, Malformed), match="changed or dam"
                ):
                    await read()
            await store.commit([Put(ours.key, ours.value)])
            assert await read()


@pytest.mark.tampers
async def test_a_changed_or_swapped_blob_is_refused(tmp_path):
    async with upkept(tmp_path) as mesh:
        runs = [await mesh.echo(os.urandom(40_000).hex()) for _ in range(2)]
        for folder in ("runs", "archive"):
            names = [name async for name in mesh.storage.blobs.names(folder)]
            other = await mesh.storage.blobs.get(next(name for name in names if runs[1] in name))
            ours = [name for name in names if runs[0] in name]
            assert ours
            for name in ours:
                data = await mesh.storage.blobs.get(name)
                for forged in (data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], other):
                    await mesh.storage.blobs.put(name, forged)
                    with pytest.raises((cellmesh.Conflict, cellmesh.StoreError), match="changed or damaged"):
                        await mesh.client.export(runs[0])
                await mesh.storage.blobs.put(name, data)
            await mesh.finish(runs[0])
            await mesh.archive()
