"""A home that the release of format 1 wrote opens whole, and its runs keep their rules."""

import asyncio
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected, existing_store
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.recovery import recover
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.upgrade.upgrade import upgrade
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.notices import Queued
from cellmesh.dsl.data import read_data
from cellmesh.journal.encryption import Envelope, Locked
from cellmesh.journal.store.addresses import open_blobs, open_store
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import Delete, Put, StoreError, scan
from cellmesh.journal.store.sqlite.store import SqliteStore
from tests.support.cli import Cli
from tests.support.effect_runs import written
from tests.support.etcd import Etcd
from tests.support.released import run_released
from tests.support.runs import opened, until, write
from tests.support.scripted import says, scripted
from tests.support.skills import COMMON

OLD_RULES = """
metadata:
  name: old_rules
  output: {gross: "${{ input.net + input.net * 20 / 100 }}", text: "${{ 2 * 1.5 }} EUR"}
nodes:
  when: {type: contract, schema: {format: date-time}, value: "${{ input.when }}"}
  price: {type: contract, schema: {multipleOf: 0.01}, value: "${{ input.price }}"}
  works: {type: skill, skill: echo}
  breaks: {type: skill, skill: fail}
  alert: {type: skill, skill: echo}
  note: {type: skill, skill: echo}
edges:
  - {from: works, to: alert, case: error}
  - {from: breaks, to: alert, case: error}
  - {from: price, to: note, case: breached}
"""
CHILD = """
metadata: {name: child, output: "${{ nodes.hear / 2 }}"}
nodes:
  hear: {type: inbox, agent: child}
"""
WAITING = """
metadata:
  name: waiting
  output: "${{ [vars.amount, nodes.loop.state, nodes.each, nodes.child, nodes.held, nodes.after] }}"
nodes:
  quote: {type: skill, skill: echo, set: {amount: 600}, compensate: {type: skill, skill: echo}}
  review: {type: human_approval, approvers: [ann, bob], quorum: 2, title: "Refund ${{ vars.amount }}"}
  loop:
    type: climb
    state: 0
    max_iterations: 5
    until: state > 0
    body: {output: "${{ nodes.hear / 2 }}", nodes: {hear: {type: inbox, agent: loop}}}
  each:
    type: parallel
    over: [1, 2]
    tolerate: 1
    body:
      output: ${{ nodes.hear }}
      nodes:
        first: {type: skill, skill: echo, input: {value: "${{ 1 / (item - 1) }}"}}
        hear: {type: inbox, agent: each}
      edges: [{from: first, to: hear}]
  child: {type: subgraph, workflow: child.yaml}
  held: {type: skill, skill: fail, on_failure: hold}
  after: {type: subgraph, workflow: child.yaml}
edges:
  - {from: quote, to: review}
  - {from: child, to: after}
"""
PAYOUT = """
metadata:
  name: payout
  description: zebra-4711
  placement: {clearance: secret}
  concurrency: {limit: 1, key: input.account}
  output: ${{ size(nodes.paid.text) }}
nodes:
  paid: {type: inbox, agent: bank, match: "message.account == input.account"}
"""
MIXED = """
nodes:
  low: {type: service_call, service: messaging, op: send, input: {agent: low, message: "${{ input }}"}}
  high:
    type: service_call
    service: messaging
    op: send
    input: {agent: high, message: "${{ input }}"}
    placement: {clearance: confidential}
"""
AGENTS = """
metadata: {name: agents, output: "${{ nodes.loop.state }}"}
nodes:
  loop:
    type: climb
    until: "true"
    max_iterations: 1
    budget: {tokens: 1}
    body:
      output: ${{ nodes.ask }}
      nodes:
        ask: &ask
          {type: agent, model: small, prompt: "${{ input }}", tools: [shop.find],
           output_schema: {type: number}}
        panel: {type: consensus, agents: {one: *ask, two: *ask}}
"""
OLD_CELL = """
import cellmesh
with cellmesh.open("edge", store="home/store.db"):
    pass
"""
MARKER = "zebra-4711"
LARGE = MARKER * 4000
WORDY = f"nodes: {{say: {{type: skill, skill: echo, input: {{value: {LARGE}}}}}}}"
CLEAR = [MARKER, keys.tag("default", "bank"), keys.tag("default", None, "payout", MARKER)]
CLEAR += [keys.tag("default", "payout", [MARKER]), keys.tag("default", "label", MARKER)[:16]]
"""The marker, and the plain hashes by which a guess at it could be confirmed."""


class Killed(Exception):
    pass


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    documents = {"old_rules": OLD_RULES, "child": CHILD, "waiting": WAITING, "payout": PAYOUT, "wordy": WORDY}
    documents |= {"mixed": MIXED, "agents": AGENTS}
    for name, text in documents.items():
        # As JSON, since the release's YAML library is not installed.
        data = read_data(write(folder, text, name))
        (folder / f"{name}.yaml").write_text(json.dumps(data))
    return folder, json.loads(run_released(1, folder, Path(__file__).with_name("make_format_1.py")))


@pytest.fixture
def runs(released, tmp_path):
    """Their home is copied to `tmp_path`."""
    shutil.copytree(released[0] / "home", tmp_path / "home")
    assert list((tmp_path / "home/blobs").rglob(f"*{released[1]['archived']}*"))
    assert in_clear(tmp_path / "home") == CLEAR
    return released[1]


def in_clear(folder):
    data = b"".join(str(file).encode() + file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return [text for text in CLEAR if text.encode() in data]


async def upgraded(folder, store=None, **options):
    home = Home(folder / "home")
    async with existing_store(home, configure(store=store)) as opened_store:
        blobs = open_blobs(home.blobs_address, home.path)
        return await upgrade(home, opened_store, blobs, print, named=store is None, **options)


async def check_what_was_kept(bench, runs):
    mesh, given = bench.client, {"account": MARKER, "large": LARGE}
    found = await mesh.runs(correlation=f"{MARKER}-customer")
    assert [(run.id, run.label) for run in found.runs] == [(runs[n], MARKER) for n in ("queued", "paying")]
    assert (await mesh.start("payout", given, key=MARKER)).id == runs["paying"]
    with pytest.raises(cellmesh.ClientError, match="other input"):
        await mesh.start("payout", {"account": MARKER}, key=MARKER)
    assert not await mesh.send("bank", {"account": "another", "text": LARGE}, id=MARKER)
    assert [schedule.input for schedule in await mesh.schedules()] == [{"account": MARKER}]
    assert (await mesh.get(runs["finished"])).reruns == (runs["rerun"],)
    assert (await bench.finish((await mesh.start("wordy")).id)).status == "completed"

    late = (await mesh.start("payout", given)).id
    assert "1 ahead" in str((await mesh.get(late)).steps)
    for size, run in enumerate((runs["paying"], runs["queued"], late)):
        await mesh.send("bank", {"account": MARKER, "text": "x" * size})
        assert (await bench.finish(run)).output == size
    await mesh.send("bank", {"account": "fourth", "text": "four"})
    assert (await bench.finish(runs["mailed"])).output == 4
    for account, size in (("another", len(LARGE)), ("a third", len(MARKER))):
        assert (await bench.finish((await mesh.start("payout", {"account": account})).id)).output == size
    assert (await bench.finish(runs["archived"])).status == "completed"


async def test_an_upgrade_that_dies_again_and_again_is_finished_in_the_end(tmp_path, runs, monkeypatch):
    """A try dies just after a write, and later tries get more of them."""
    left = 0

    def dying(real):
        async def write(*arguments):
            nonlocal left
            if left < 0:
                raise Killed
            result, left = await real(*arguments), left - 1
            if left < 0:
                raise Killed
            return result

        return write

    with monkeypatch.context() as patch:
        for kind, name in ((SqliteStore, "commit"), (FolderBlobs, "put"), (FolderBlobs, "delete")):
            patch.setattr(kind, name, dying(getattr(kind, name)))
        for tries in range(1000):
            left = tries // 2
            with suppress(Killed):
                await upgraded(tmp_path)
                break
    assert 10 < tries < 999
    assert in_clear(tmp_path / "home") == []
    async with opened(tmp_path, COMMON) as bench:
        await check_what_was_kept(bench, runs)


async def test_on_etcd_no_old_value_outlasts_the_upgrade_and_a_defragmentation(tmp_path, runs):
    with Etcd(tmp_path / "etcd") as etcd:
        old, new = await open_store(str(tmp_path / "home/store.db")), await open_store(etcd.address)
        await asyncio.gather(*[new.commit([Put(item.key, item.value)]) async for item in scan(old, "")])
        while await new.commit([Put("swept", b"0")]) < (await old.range("swept")).revision:
            pass  # Epochs are revisions, and must go on growing.
        await asyncio.gather(old.close(), new.close())
        for file in (tmp_path / "home").glob("store.db*"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        assert not (await upgraded(tmp_path, etcd.address)).history_kept
        await until(lambda: (etcd.control("defrag"), not in_clear(tmp_path / "etcd/member0/member/snap"))[1])
        assert in_clear(tmp_path / "home") == []
        async with opened(tmp_path, COMMON, store=etcd.address) as bench:
            await check_what_was_kept(bench, runs)


async def test_another_home_is_told_how_to_upgrade_and_gets_the_keys_of_its_level(tmp_path, runs):
    home, edge = Home(tmp_path / "home"), Home(tmp_path / "edge")
    shutil.copytree(home.path / "cells", edge.path / "cells")
    shutil.copy(home.root_public_file, edge.path)
    config = configure(store=home.store_address, blobs=home.blobs_address, name="edge")
    with pytest.raises(StoreError, match="run `cellmesh upgrade` in the home that has root"):
        await connected(edge, config).__aenter__()
    assert Cli(tmp_path).json("upgrade", "--home", home.path)["upgraded"]
    assert not (await upgraded(tmp_path)).upgraded
    async with connected(edge, config) as storage:
        with pytest.raises(Locked, match=r"of the level 'public'.*latest \.cert file"):
            Cell(edge, config, storage, edge.cell_identity("edge"))
    shutil.copy(home.path / "cells/edge.cert", edge.path / "cells")
    async with connected(edge, config) as storage:
        client = LocalClient(storage)
        assert (await client.get(runs["archived"])).output == {"gross": 238, "text": "3.0 EUR"}
        assert (await client.get(runs["paying"])).label is None
        assert [each.name for each in await client.definitions(all=True)] == ["old_rules", "wordy"]
        assert await client.schedules() == []
        for agent, rank in (("low", 0), ("high", 2)):
            box = keys.inbox(keys.box(storage.keyring, "default", agent))
            assert [Envelope.decode(item.value, box).rank async for item in scan(storage.store, box)] == [
                rank
            ]
        (notice,) = [Queued.read(storage.keyring, item) async for item in scan(storage.store, "notice/")]
        assert (notice.standing.run, notice.standing.variables) == (runs["paying"], None)
    (script := tmp_path / "old.py").write_text(OLD_CELL)
    with pytest.raises(AssertionError, match=r"written by a newer cellmesh \(layout 2\)"):
        run_released(1, tmp_path, script)


@pytest.mark.tampers
async def test_what_is_missing_stops_it_until_the_loss_is_accepted(tmp_path, runs):
    home = tmp_path / "home"
    (home / "blobs").rename(home / "away")
    with pytest.raises(StoreError, match="needs the mesh's blob store"):
        await upgraded(tmp_path)
    (home / "away").rename(home / "blobs")
    next((home / "blobs/archive").rglob(f"{runs['archived']}*")).unlink()
    async with existing_store(Home(home), configure()) as store:
        await store.commit([Put(keys.summary(runs["queued"]), MARKER.encode())])
    with pytest.raises(StoreError, match=f"run/{runs['queued']} in the store is damaged.*--accept-loss"):
        await upgraded(tmp_path)
    lost = (await upgraded(tmp_path, accept_loss=True)).lost
    assert [runs["archived"] in what for what in lost] == [False, True]
    assert in_clear(home) == []


async def test_a_bundle_that_a_restored_store_does_not_know_is_kept_for_recover(tmp_path, runs):
    home, run = Home(tmp_path / "home"), runs["archived"]
    async with existing_store(home, configure()) as store:
        await store.commit([Delete(item.key) async for item in scan(store, "") if run in item.key])
    async with connected(home, configure()) as storage:
        assert in_clear(home.path) == []
        assert (await recover(storage, print)).recovered == [run]
        assert (await summaries.read(storage.store, run))[0].status == "completed"


async def test_finished_archived_and_waiting_runs_go_on_and_verify(tmp_path, runs):
    async with opened(tmp_path, COMMON) as bench:
        mesh, waiting = bench.client, runs["waiting"]
        for name in ("archived", "finished"):
            ended = await bench.finish(runs[name])
            assert (ended.status, ended.output) == ("completed", {"gross": 238, "text": "3.0 EUR"})

        await mesh.resume(waiting)
        await mesh.approve(waiting, "bob", node="review")
        await mesh.resolve(waiting, "supply", node="held", output="supplied")
        for agent, message in (("loop", 7), ("each", "heard"), ("child", 9), ("child", 11)):
            await mesh.send(agent, message)
        assert (await bench.finish(waiting)).output == [700, 3, [None, "heard"], 4, "supplied", 5]

        given = {"net": 199, "price": 19.99, "when": "tomorrow"}
        new = await bench.finish((await mesh.start("old_rules", given)).id)
        assert (new.status, new.error) == ("refused", "when: the contract is breached: schema")


async def test_agents_replay_and_go_on_with_their_old_requests_and_output(tmp_path, released):
    folder, runs = released
    shutil.copytree(folder / "agents", tmp_path / "home")

    async def answer(request):
        asked = await request.json()
        return says("7") if "messages" in asked else "found"

    async with scripted(*[answer] * 9) as server:
        config = json.loads((folder / "cell.yaml").read_text())
        config["models"]["small"]["url"] = config["tools"]["shop"]["url"] = server.url
        async with opened(tmp_path, config=written(tmp_path, {}, config)[1]) as bench:
            await bench.client.resume(runs["asking"])
            for name in ("agents", "asking"):
                output = (await bench.finish(runs[name])).output
                assert (list(output), output["value"]) == (["text", "value", "usage"], 7)


async def test_a_live_run_migrates_and_follows_the_new_rules_while_its_child_keeps_the_old(tmp_path, runs):
    write(tmp_path, CHILD, "child")
    async with opened(tmp_path, COMMON) as bench:
        mesh, waiting = bench.client, runs["waiting"]
        await mesh.migrate(
            waiting, write(tmp_path, WAITING.replace("skill: fail,", "skill: echo,"), "waiting")
        )
        await mesh.resume(waiting)
        await mesh.approve(waiting, "bob", node="review")
        await mesh.resolve(waiting, "retry", node="held")
        for agent, message in (("loop", 7), ("each", "heard"), ("child", 9), ("child", 11)):
            await mesh.send(agent, message)
        assert (await bench.finish(waiting)).output == [700, 3.5, [None, "heard"], 4, None, 5.5]
