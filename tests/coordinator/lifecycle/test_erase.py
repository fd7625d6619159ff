import json
import re
import subprocess
import zlib
from contextlib import suppress

import pytest
from msgspec.structs import astuple

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs import keys
from cellmesh.journal.compression import zstd
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.store.contract import Unavailable, scan
from tests.support.api import QUICK, served
from tests.support.cli import Cli
from tests.support.runs import until, write
from tests.support.skills import COMMON
from tests.support.upkeep import ECHO, WAITS, upkept

MARK = "Zelda-Quill"
KEY = f"customer-{MARK}"
ORDER = """
nodes:
  file: {type: skill, skill: paper, input: {name: "${{ input.name }}"}, retry: {attempts: 2, backoff: 1ms}}
  child: {type: subgraph, workflow: child.yaml, input: {value: "${{ input }}"}, label: "${{ input.name }}"}
  tell:
    type: service_call
    service: messaging
    op: send
    input: {agent: desk, message: "${{ input }}"}
  hear: {type: inbox, agent: "box-${{ input.id }}", timeout: 1ms}
  late: {type: parallel}
edges:
  - {from: hear, to: late, case: timeout}
"""
BATCH = """
nodes:
  each:
    type: parallel
    over: input.people
    body:
      nodes:
        one: {type: subgraph, workflow: child.yaml, input: {value: "${{ item }}"}, correlation: "${{ item }}"}
"""
SENDS = """
nodes:
  tell: {type: service_call, service: messaging, op: send, input: {agent: desk, message: "${{ input }}"}}
"""
SECRET = "metadata: {name: vault, placement: {clearance: secret}}" + ECHO


def paper(name: str) -> cellmesh.File:
    if cellmesh.context().attempt == 1:
        raise OSError(f"no paper for {name}")  # Its traceback is a log.
    file = cellmesh.File.create("letter.txt")
    file.path.write_text(f"Dear {name}")
    return file


def holds_mark(data):
    """Also in what it has compressed."""
    if (start := data.find(b"\x28\xb5\x2f\xfd", 0, 128)) >= 0:
        try:
            data = zstd.ZstdDecompressor().decompress(data[start:])
        except zstd.ZstdError:  # A difference from an earlier value, which only the marked runs have.
            return True
    for found in re.finditer(rb"\x78\x5e", data):
        with suppress(zlib.error):
            if holds_mark(zlib.decompressobj().decompress(data[found.start() :])):
                return True
    return MARK.encode() in data


@pytest.fixture
def secrets(monkeypatch):
    """Both ends of every ciphertext that holds the mark. So it is found even where its key is gone."""
    ends, encrypt = [], Cipher.encrypt

    def noting(self, name, data):
        encrypted = encrypt(self, name, data)
        if holds_mark(bytes(data)):
            ends.extend([(name, encrypted[:12]), (name, encrypted[-12:])])
        return encrypted

    monkeypatch.setattr(Cipher, "encrypt", noting)
    return ends


async def traces(mesh, secrets):
    """The names of those that the store, or any file of the home, still has."""
    # By another process, since closing a file of SQLite here would drop this one's locks.
    files = [file for file in mesh.home.path.rglob("*") if file.is_file()]
    data = subprocess.run(["cat", *files], capture_output=True).stdout
    data += b"".join([item.key.encode() + item.value async for item in scan(mesh.store, "")])
    return {name for name, end in [*secrets, ("in clear", MARK.encode())] if end in data}


async def order(mesh, name, key, size=1):
    write(mesh.folder, ECHO, "child")
    given = {"name": name, "id": key, "notes": name * size}
    run = await mesh.run(ORDER, given, correlation=key, label=name, key=name)
    assert run.status == "completed", run.error
    return run.id


async def verdict(mesh, run):
    return (await mesh.client.verify(run)).verdict


@pytest.mark.parametrize("store", ["sqlite", "etcd", "etcd alone"])
async def test_nothing_of_an_erased_customer_can_be_decrypted(store, request, tmp_path, secrets):
    address = None if store == "sqlite" else request.getfixturevalue("etcd_address")
    alone, skills = store == "etcd alone", [*COMMON, paper]
    if alone:  # A file needs a blob store.
        skills[-1] = cellmesh.skill(name="paper")(lambda name: name)
    async with upkept(tmp_path, address, skills, blobs=None if alone else "home/blobs") as mesh:
        client, first = mesh.client, await order(mesh, MARK, KEY, size=4_000)
        await mesh.archive()
        rerun = (await mesh.finish((await client.rerun(first, node="file")).id)).id
        await client.send(f"box-{KEY}", {"too late": MARK})
        other = await order(mesh, "Yann", "customer-2")
        before = await traces(mesh, secrets)
        assert {"inbox", "journal", "runs"} | (set() if alone else {"archive", "files", "log"}) <= {
            name.split("/")[0] for name in before
        }

        planned = await client.erase(correlation=KEY, dry_run=True)
        assert await traces(mesh, secrets) == before
        revision = (await mesh.store.range("", limit=1)).revision
        erased = await client.erase(correlation=KEY)

        assert (erased.runs, erased.messages) == (planned.runs, planned.messages)
        assert erased.complete and len(erased.runs) == 4 and {first, rerun} < set(erased.runs)
        assert erased.messages == 2 and not erased.copies
        assert await traces(mesh, secrets) == set()
        if address:
            with pytest.raises(subprocess.CalledProcessError):
                request.getfixturevalue("etcd").control("get", "any", f"--rev={revision}")
        assert [await verdict(mesh, run) for run in (first, rerun, other)] == ["redacted"] * 2 + ["complete"]
        assert not (await client.runs(correlation=KEY)).runs and not (await client.runs(label=MARK)).runs
        assert (await client.get(first)).label is None
        assert (await mesh.run(WAITS)).output["hear"]["name"] == "Yann"
        assert len(await mesh.keys(keys.START_KEYS)) == 1
        again = await client.erase(correlation=KEY)
        assert again.complete and not again.runs


async def test_a_redaction_leaves_nothing_in_the_free_pages(tmp_path, secrets):
    async with upkept(tmp_path) as mesh:
        run = (await mesh.run(ECHO, {"value": MARK})).id
        assert await traces(mesh, secrets)
        Cli(tmp_path, CELLMESH_HOME=mesh.home.path)("redact", run)
        assert await traces(mesh, secrets) == set()


async def test_an_erasure_that_dies_at_any_write_is_finished_by_the_next(tmp_path, secrets, monkeypatch):
    async with upkept(tmp_path, skills=[*COMMON, paper]) as mesh:
        run, commit, seen = await order(mesh, MARK, KEY, size=4_000), mesh.store.commit, set()
        await mesh.run(BATCH, {"people": [KEY, "customer-2"]})

        async def dying(writes, conditions=()):
            """Just after each write that no earlier try has made."""
            nonlocal dead
            if dead:
                raise Unavailable("killed")
            made = frozenset((type(write), astuple(write)[0]) for write in writes)
            if any(key.startswith(keys.ADMIN) for _, key in made):  # Each try's record has a new id.
                made = keys.ADMIN
            dead = dies = made not in seen
            seen.add(made)
            revision = await commit(writes, conditions)
            if dies:
                raise Unavailable("killed")
            return revision

        monkeypatch.setattr(mesh.store, "commit", dying)
        erased = None
        while erased is None:
            dead = False
            with suppress(Unavailable):
                erased = await LocalClient(mesh.storage).erase(correlation=KEY)
        assert erased.complete and len(seen) > 20 and await traces(mesh, secrets) == set()
        assert await verdict(mesh, run) == "redacted"


async def test_a_batch_and_the_taker_of_a_message_lose_only_their_copies(mesh, secrets):
    write(mesh.folder, ECHO, "child")
    batch = await mesh.run(BATCH, {"people": [KEY, "customer-2"]}, label="nightly")
    rerun = await mesh.finish((await mesh.client.rerun(batch.id)).id)
    await mesh.run(SENDS, {"name": MARK}, correlation=KEY)
    taker = await mesh.run(WAITS, {"shift": "morning"})
    await mesh.run(SENDS, {"name": MARK}, correlation=KEY)
    named = await mesh.run(WAITS, label=f"call {MARK} back", correlation="shift-1")

    erased = await mesh.client.erase(correlation=KEY)
    assert erased.complete and erased.copies == sorted([batch.id, rerun.id, taker.id, named.id])
    assert await traces(mesh, secrets) == set()
    assert "morning" in (await mesh.client.payloads(taker.id))[0].text
    named = await mesh.client.get(named.id)
    assert (named.label, named.correlation) == (None, "shift-1")
    neighbour = (await mesh.client.runs(correlation="customer-2")).runs[-1]
    assert (await mesh.client.get(neighbour.id)).output == {"say": "customer-2"}
    assert (await mesh.client.get(batch.id)).label == "nightly"


@pytest.mark.parametrize("options", [{}, {"correlation": KEY}], ids=["redact", "erase"])
async def test_no_key_that_stays_opens_the_erased_payloads_in_a_backup(mesh, options):
    """A rotation carries the data keys of the store forward, so destroying level keys would not help."""
    run = await mesh.echo(MARK, label="kept", **options)
    backup = [item async for item in scan(mesh.store, keys.journal(run))]
    assert holds_mark((await mesh.storage.run_key(run)).decrypt(backup[0].key, backup[0].value))
    if options:
        await mesh.client.erase(**options)
    else:
        await archive.rewrite(mesh.storage, run, lambda piece: piece.redacting([0]))
    assert (await mesh.client.get(run)).label == (None if options else "kept")
    with pytest.raises(Malformed):
        (await mesh.storage.run_key(run)).decrypt(backup[0].key, backup[0].value)


async def test_live_runs_are_named_and_erased_by_a_repeat_once_they_end(mesh, secrets):
    write(mesh.folder, ECHO, "child")
    own = await mesh.start(WAITS, {"name": MARK}, correlation=KEY)
    batch = await mesh.start(BATCH + "  hear: {type: inbox, agent: other}", {"people": [KEY]})

    async def child():
        return (await mesh.client.runs(correlation=KEY, workflow="child")).runs

    await mesh.finish((await until(child))[0].id)

    erased = await mesh.client.erase(correlation=KEY)
    assert not erased.complete and erased.live == sorted([own, batch]) and len(erased.runs) == 1
    for run in erased.live:
        await mesh.client.cancel(run)
        await mesh.client.wait(run)
    assert (await mesh.client.erase(correlation=KEY)).complete
    assert await traces(mesh, secrets) == set()


async def test_a_shared_inbox_keeps_the_messages_of_others(mesh):
    await mesh.client.send("desk", "first")
    await mesh.run(WAITS, correlation="4711")
    for message in ({"customer": "4711"}, {"customer": "47110"}, {"items": 4711}):
        await mesh.client.send("desk", message, id=json.dumps(message))
    erased = await mesh.client.erase(correlation="4711")
    assert (
        erased.messages == 1 and "'desk' keeps messages that do not name the customer: 2" in erased.notes[0]
    )
    await mesh.client.send("desk", {"customer": "4711"}, id='{"customer": "4711"}')
    assert (await mesh.client.erase(correlation="4711", inboxes=["desk"])).messages == 2
    assert not await mesh.keys(keys.INBOXES)


async def test_a_key_that_is_not_cleared_erases_what_it_may_and_claims_no_success(mesh):
    low, high = await mesh.echo(correlation=KEY), (await mesh.run(SECRET, {"value": 1}, correlation=KEY)).id
    async with connected(mesh.home, configure(), clearance="public") as storage:
        erased = await LocalClient(storage).erase(correlation=KEY)
    assert not erased.complete and erased.runs == [low] and "'secret'" in erased.left[0]
    assert await verdict(mesh, high) == "complete"
    erased = await mesh.client.erase(correlation=KEY)
    assert erased.complete and high in erased.runs


@pytest.mark.tampers
async def test_a_damaged_run_is_reported_and_the_others_are_erased(mesh):
    damaged = await mesh.echo(label=MARK)
    await mesh.archive()
    for file in mesh.blobs().values():
        file.write_bytes(b"damaged")
    sound = await mesh.echo(label=MARK)
    erased = await mesh.client.erase(label=MARK)
    assert not erased.complete and erased.runs == [sound] and damaged in erased.left[0]


async def test_over_http_the_runs_of_another_caller_are_left_and_reported(tmp_path):
    async with served(tmp_path) as site:
        shop, other = await site.client("shop"), await site.client("other")
        own, theirs = [
            await client.wait((await client.start(QUICK, correlation=KEY)).id) for client in (shop, other)
        ]
        erased = await shop.erase(correlation=KEY)
        assert not erased.complete and erased.runs == [own.id] and "another caller" in erased.left[0]
        assert theirs.id not in str(erased) and (await other.verify(theirs.id)).verdict == "complete"
        assert (await site.local().erase(correlation=KEY)).complete


async def test_a_run_that_is_redacted_whole_loses_its_label_and_its_messages(mesh):
    run = await mesh.run(SENDS, {"name": MARK}, label=MARK)
    assert Cli(mesh.folder, CELLMESH_HOME=mesh.home.path).json("redact", run.id)["messages"] == 1
    assert not await mesh.keys(keys.INBOXES) and (await mesh.client.get(run.id)).label is None


async def test_the_command_asks_first_and_fails_while_a_run_is_live(mesh):
    ended, live = await mesh.echo(correlation=KEY), await mesh.start(WAITS, correlation=KEY)
    cli = Cli(mesh.folder, CELLMESH_HOME=mesh.home.path)
    assert "--yes" in cli("erase", "--correlation", KEY, status=2).stderr
    said = cli("erase", "--correlation", KEY, "--yes", status=1).stdout
    assert f"Erased 1 run and 0 messages\nrun {ended}\nNot erased: the run {live} has not ended" in said
    with pytest.raises(cellmesh.ClientError, match="either `correlation` or `label`"):
        await mesh.client.erase()
