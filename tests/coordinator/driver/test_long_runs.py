"""Snapshots and trimmed journals, on real stores."""

import asyncio
import shutil

import cbor2
import pytest
from msgspec.structs import replace

import cellmesh
from cellmesh.cell.home import rotation
from cellmesh.cell.peers.finished_attempts import has_moved_on
from cellmesh.coordinator.driver import driver, snapshotter
from cellmesh.coordinator.lifecycle import archive, relocation, revocations
from cellmesh.coordinator.runs import clock, keys, marks, posting, segments, snapshots
from cellmesh.coordinator.runs.loading import Damaged, load
from cellmesh.coordinator.runs.mark_copies import MarkCopies
from cellmesh.journal import entries
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import Put, StoreError, scan
from tests.support.runs import until
from tests.support.upkeep import LARGE, WAITS, upkept

LOOP = """
metadata: {name: loop, placement: {clearance: internal}}
nodes:
  ask: {type: human_approval, approvers: [ann, bob], quorum: 2}
  loop:
    type: climb
    max_iterations: 1000
    until: state == "stop"
    body: {nodes: {hear: {type: inbox, agent: "${{ input.agent }}"}}, output: "${{ nodes.hear }}"}
"""


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(driver, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(snapshotter, "EVERY", -10)
    monkeypatch.setattr(snapshotter, "GRACE_SECONDS", 0)
    monkeypatch.setattr(snapshotter, "WHEN_PARKING", 1)
    monkeypatch.setattr(segments, "TRIM_ENTRIES", 8)
    monkeypatch.setattr(segments, "PACK_SEGMENTS", 3)


async def parked(mesh, run):
    async def idle():
        return not any([await mesh.keys(key) for key in (keys.INBOXES, keys.mailbox(run), keys.live(run))])

    await until(idle)


async def passes(mesh, run, count, message="secret", agent="desk"):
    for _ in range(count):
        await mesh.client.send(agent, message)
    await parked(mesh, run)


async def looping(mesh, count=12, message="secret", agent="desk"):
    run = await mesh.start(LOOP.replace(", placement: {clearance: internal}", ""), {"agent": agent})
    await passes(mesh, run, count, message, agent)
    return run


async def finished(mesh, run):
    await mesh.client.send("desk", "stop")
    for voter in "ann", "bob":
        await mesh.client.approve(run, voter)
    return (await mesh.finish(run)).output["loop"]["iterations"]


async def loaded(mesh, run):
    return await load(mesh.storage, run, await snapshots.read(mesh.storage, run))


async def packs(mesh, run):
    return [file for name, file in mesh.blobs().items() if name.startswith(f"runs/{run}/")]


async def test_etcd_keeps_only_the_tail_and_every_reader_gets_the_whole_journal(etcd_mesh):
    mesh, run = etcd_mesh, await looping(etcd_mesh, 40)
    journal = await mesh.entries(run)
    assert [entry.seq for entry in journal] == list(range(len(journal))) and len(journal) > 120
    assert len(await mesh.keys(keys.journal(run))) < 15
    backward = [each.entries async for each in mesh.storage.segments.backward(run)]
    assert backward[::-1] == [each.entries async for each in mesh.storage.segments.forward(run)]
    assert (await load(mesh.storage, run, None)).head == (await loaded(mesh, run)).head
    assert await finished(mesh, run) == 41

    await mesh.archive()
    assert not await mesh.keys(keys.trimmed(run)) + await mesh.keys(keys.snapshot(run))
    assert [name.split("/")[0] for name in mesh.blobs()] == ["archive"]
    assert (await mesh.entries(run))[: len(journal)] == journal


async def test_a_new_run_has_no_snapshot_until_it_parks_or_its_grace_ends(mesh, monkeypatch):
    monkeypatch.setattr(snapshotter, "GRACE_SECONDS", 3600)
    assert (await loaded(mesh, await looping(mesh, 0))).snapshot

    monkeypatch.setattr(driver, "IDLE_SECONDS", 3600)
    young = await mesh.start(WAITS)
    monkeypatch.setattr(snapshotter, "GRACE_SECONDS", 0.2)
    idle = await mesh.start(WAITS)
    await until(lambda: mesh.keys(keys.snapshot(idle)))
    assert (await loaded(mesh, idle)).snapshot and not await mesh.keys(keys.snapshot(young))


async def test_readers_that_are_overtaken_by_trimming_get_every_entry_once(mesh, monkeypatch):
    run, whole_page = await looping(mesh), mesh.store.range
    monkeypatch.setattr(mesh.store, "range", lambda *at, **how: whole_page(*at, **{**how, "limit": 2}))
    reader, seen = mesh.storage.segments.forward(run), []
    async for segment in reader:
        seen += segment.entries
        if len(seen) == len(segment.entries) or 40 < len(seen) < 46:
            await passes(mesh, run, 6)
    assert [entries.decode(data).seq for data, _ in seen] == list(range(len(await mesh.entries(run))))


async def test_follow_goes_on_from_any_entry_while_the_journal_is_trimmed(mesh):
    async def follow(after):
        return [event.entry async for event in mesh.client.follow(run, after=after) if event.entry]

    run = await looping(mesh)
    places = [-1, 0, 7, 20, len(await mesh.entries(run)) - 1]
    followers = asyncio.gather(*map(follow, places))
    await passes(mesh, run, 12)
    await finished(mesh, run)
    journal = await mesh.entries(run)
    assert await followers == [journal[after + 1 :] for after in places]


@pytest.mark.tampers
async def test_a_wake_a_get_a_vote_and_a_follower_read_no_old_entry(mesh):
    run = await looping(mesh)
    last = (await mesh.entries(run))[-1]
    for file in await packs(mesh, run):
        file.unlink()
    events = mesh.client.follow(run, after=last.seq - 1)
    assert (await anext(events)).entry == last
    await events.aclose()
    await passes(mesh, run, 1)
    await mesh.client.approve(run, "ann")
    assert {step.state for step in (await mesh.client.get(run)).steps} >= {"approval"}
    with pytest.raises(cellmesh.ClientError, match="is not in the blob store"):
        await mesh.entries(run)


@pytest.mark.tampers
async def test_a_damaged_pack_is_named_and_its_run_is_not_archived(mesh):
    run = await looping(mesh)
    file = (await packs(mesh, run))[0]
    file.write_bytes(file.read_bytes()[:-1])
    await mesh.client.cancel(run)
    await mesh.client.wait(run)
    await mesh.archive()
    with pytest.raises(cellmesh.ClientError, match=f"{file.name} has been changed or damaged"):
        await mesh.client.export(run)
    assert await mesh.keys(keys.trimmed(run))


async def test_without_a_shared_blob_store_nothing_is_trimmed(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address, blobs=None) as mesh:
        run = await looping(mesh, message=LARGE, count=4)
        assert (await loaded(mesh, run)).snapshot and not mesh.blobs()
        assert not await mesh.keys(keys.trimmed(run))
        assert await finished(mesh, run) == 5


async def test_redaction_leaves_no_pack_and_no_snapshot(mesh, monkeypatch):
    monkeypatch.setattr(snapshotter, "SPILL_SIZE", 0)
    run = await looping(mesh, message=LARGE, count=5)
    assert await mesh.keys(keys.trimmed(run)) and any("snapshot-" in name for name in mesh.blobs())
    assert (await loaded(mesh, run)).snapshot
    await finished(mesh, run)
    assert not await mesh.keys(keys.snapshot(run))
    await archive.rewrite(mesh.storage, run, lambda journal: journal.redacting(range(len(journal.entries))))
    assert [name.split("/")[0] for name in mesh.blobs()] == ["archive"]
    assert not await mesh.keys(keys.trimmed(run))


@pytest.mark.tampers
async def test_moving_the_blob_store_takes_the_packs_and_notices_their_loss(mesh, tmp_path):
    run, source = await looping(mesh), mesh.storage.blobs.direct
    names = [name for name in mesh.blobs() if name.startswith("runs/")]
    shutil.move(mesh.home.path / "blobs/runs", tmp_path / "away")
    with pytest.raises(StoreError, match=run):
        await relocation.move(mesh.store, [source], FolderBlobs(tmp_path / "new"), accept_loss=False)
    shutil.move(tmp_path / "away", mesh.home.path / "blobs/runs")
    await relocation.move(mesh.store, [source], FolderBlobs(tmp_path / "new"), accept_loss=False)
    assert names and all((tmp_path / "new" / name).exists() for name in names)


@pytest.mark.tampers
async def test_a_mark_of_a_trimmed_entry_holds_until_the_store_goes_back_before_it(mesh):
    run = await looping(mesh)
    backup = [item for prefix in ("journal/", "trimmed/") async for item in scan(mesh.store, prefix)]
    await passes(mesh, run, 1)
    last = (await mesh.store.range(keys.journal(run), limit=1, reverse=True)).items[0]
    other_cell = marks.Marks(mesh.store, MarkCopies(None))
    other_cell.reached(run, last.key, last.created)
    await passes(mesh, run, 12)
    assert await mesh.store.get(last.key) is None
    assert await other_cell.commit([Put("note", b"")], ())

    await mesh.store.commit([Put(item.key, item.value) for item in backup])
    assert await other_cell.commit([Put("note", b"")], ()) is None
    assert not (await marks.read_restore(mesh.store))[0].recovered


async def test_a_worker_learns_from_the_packs_whether_an_attempt_has_ended(mesh):
    run = await looping(mesh)
    verdicts = {}
    for data, _ in (await mesh.storage.journal(run)).entries[:12]:
        if (body := entries.decode(data)).kind is Kind.INTENT:
            job = type("Job", (), {"run": run, "intent": digest(data), "path": body.path, "attempt": 1})
            verdicts[body.path[-1][0]] = await has_moved_on(mesh.storage, job)
    assert verdicts == {"ask": False, "loop": False, "hear": True}


async def store_snapshot(mesh, run, data):
    key = await mesh.storage.run_key(run)
    await mesh.store.commit([Put(keys.snapshot(run), key.encrypt(keys.snapshot(run), data))])


async def test_a_snapshot_that_cannot_be_believed_or_read_means_a_replay(mesh):
    other, run = await looping(mesh, 2, agent="other"), await looping(mesh, 4)
    good, replayed = await snapshots.read(mesh.storage, run), await load(mesh.storage, run, None)
    cell = mesh.home.cell_identity(good.coordinator)
    data = good.signed(cell)
    await store_snapshot(mesh, run, data)
    assert (await loaded(mesh, run)).snapshot
    mesh.home.enroll(Purpose.PERSON, "ann")
    person = mesh.home.person_identity("ann")
    for what, bad in {
        "empty": b"",
        "cut short": data[:-1],
        "changed": replace(good, latest=good.latest + 1).signed(cell)[:64] + data[64:],
        "of another run": (await snapshots.read(mesh.storage, other)).signed(cell),
        "of another version": replace(good, state=cbor2.dumps([0, *cbor2.loads(good.state)[1:]])).signed(
            cell
        ),
        "of another history": replace(good, head=replace(good.head, hash=bytes(32))).signed(cell),
        "ahead of the journal": replace(good, head=replace(good.head, seq=999)).signed(cell),
        "by a person": replace(good, coordinator="ann", certificate=person.certificate_bytes).signed(person),
    }.items():
        await store_snapshot(mesh, run, bad)
        found = await loaded(mesh, run)
        assert (found.snapshot, found.head) == (None, replayed.head), what
    for what, bad in {"not encrypted": data, "in a blob that is missing": bytes(33)}.items():
        await mesh.store.commit([Put(keys.snapshot(run), bad)])
        assert (await loaded(mesh, run)).snapshot is None, what
    await passes(mesh, run, 1)
    assert (await loaded(mesh, run)).snapshot
    assert await finished(mesh, run) == 6


async def test_a_snapshot_by_a_cell_that_is_not_cleared_for_the_run_is_not_believed(mesh):
    run = await mesh.start(LOOP, {"agent": "desk"})
    await passes(mesh, run, 2)
    good = await snapshots.read(mesh.storage, run)
    for clearance, believed in ("internal", True), ("public", False):
        cell = mesh.home.cell_identity(good.coordinator, clearance=clearance)
        data = replace(good, certificate=cell.certificate_bytes).signed(cell)
        await store_snapshot(mesh, run, data)
        assert bool((await loaded(mesh, run)).snapshot) is believed


@pytest.mark.tampers
async def test_a_snapshot_falls_with_a_key_that_it_stands_for_and_with_no_other(mesh):
    async def revoke(name):
        certificate = mesh.home.person_identity(name).certificate
        await revocations.publish(mesh.storage, rotation.revoke(mesh.home, certificate, 0)[0])

    for name in "ann", "bob":
        mesh.home.enroll(Purpose.PERSON, name)
    run = await looping(mesh, 2)
    await mesh.client.approve(run, mesh.home.person_identity("ann"))
    await passes(mesh, run, 4)
    await revoke("bob")
    assert (await loaded(mesh, run)).snapshot
    await passes(mesh, run, 4)
    await revoke("ann")
    with pytest.raises(Damaged, match="'ann' has been revoked"):
        await loaded(mesh, run)


async def test_a_vote_is_acknowledged_though_newer_snapshots_and_packs_cover_its_delivery(mesh, monkeypatch):
    async def slow_to_look(key):
        if key.startswith(keys.mailbox(run)):
            await passes(mesh, run, 12)
        return await get(key)

    run, get = await looping(mesh), mesh.store.get
    projected = await posting.load_state(mesh.storage, run)
    step = projected.run.request_at((("ask", None),))
    detail = {"voter": "ann", "scheme": "asserted", "shown": step.detail.shown}
    monkeypatch.setattr(mesh.store, "get", slow_to_look)
    vote = Record(Kind.VOTE, clock.now(), step.path, step.attempt, "approved", None, detail, b"{}")
    await posting.post(mesh.storage, projected, vote)
    (entry,) = await mesh.entries(run, "vote")
    assert entry.seq < segments.Trimmed.of(await get(keys.trimmed(run))).end
    assert (await load(mesh.storage, run, projected.snapshot)).snapshot == projected.snapshot
