"""A value is stored once, and a journal moves in pieces. Here pieces and parts are made small."""

import base64
import random

import pytest

import cellmesh
from cellmesh.coordinator.ledger.export import bundled, family
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.archives import blob_names
from cellmesh.coordinator.runs.spills import Cache, Spills
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.encoding import digest
from cellmesh.journal.segments import unpack
from cellmesh.journal.store.contract import StoreError, Unavailable, scan
from tests.support.journals import unpacked
from tests.support.upkeep import ECHO

SHARED = """
nodes:
  each:
    type: parallel
    over: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
    body:
      nodes:
        say: {type: skill, skill: echo, input: {value: ["${{ item }}", "${{ input }}"]}}
      output: ${{ item }}
"""
STEPS = """
nodes:
  one: {type: skill, skill: echo, input: {value: "${{ input[0] }}"}}
  two: {type: skill, skill: echo, input: {value: "${{ input[1] }}"}}
  hear: {type: inbox, agent: desk}
edges: [{from: one, to: two}, {from: two, to: hear}]
"""


def noise(size, seed=0):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


async def stored(mesh):
    values = [len(item.value) async for item in scan(mesh.store, "journal/")]
    return sum(values) + sum(file.stat().st_size for file in mesh.blobs().values())


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("cellmesh.journal.pieces.PIECE_BYTES", 20_000)
    monkeypatch.setattr("cellmesh.coordinator.runs.archives.PART_BYTES", 40_000)


async def stepped(mesh, ended=True):
    run = await mesh.start(STEPS, [noise(100_000, 1), noise(100_000, 2)])
    await mesh.step(run, "message")
    if ended:
        await mesh.client.send("desk", "go")
        await mesh.finish(run)
    return run


async def test_a_shared_input_is_stored_once_in_the_store_the_archive_and_the_bundle(mesh):
    run = (await mesh.run(SHARED, noise(200_000))).id
    assert await stored(mesh) < 250_000
    await mesh.archive()
    assert await stored(mesh) < 350_000  # The head, which is read alone, has it too.
    assert len(await mesh.client.export(run)) < 200_000


async def test_a_shared_input_that_would_fit_a_segment_is_not_stored_for_every_item(mesh):
    await mesh.run(SHARED, noise(30_000))
    assert await stored(mesh) < 400_000


async def test_a_value_that_fits_a_segment_and_comes_a_few_times_needs_no_blob(mesh):
    await mesh.echo(noise(30_000))
    assert not mesh.blobs()


@pytest.mark.parametrize("resumed_every", [1000, 1])
async def test_a_growing_value_costs_its_growth_and_reads_back(mesh, monkeypatch, resumed_every):
    storage, run = mesh.storage, await mesh.echo()
    key, segments, values = await storage.run_key(run), [], []

    async def backward(run):
        for segment in reversed(segments):
            yield segment

    monkeypatch.setattr(storage.segments, "backward", backward)
    for number in range(150):
        if number % resumed_every == 0:
            packer = storage.packer(run, key, resumed=True)
        values.append(value := b"%16d" % number + noise(40_000 + 2000 * number).encode())
        segments.append(unpack(await packer.pack([], {digest(value): value})))
    differences = sum(len(spill.difference) for each in segments for spill in each.spilled.values())
    assert await stored(mesh) + differences < sum(map(len, values)) / 12
    for number in (149, 77, 0):
        spills = Spills(storage.blobs, run, key, Cache())
        assert await spills.read(*segments[number].spilled.values()) == values[number]


async def test_two_coordinators_that_store_the_same_objects_in_another_order_lose_neither(mesh):
    storage, run = mesh.storage, await mesh.echo()
    key, packed = await storage.run_key(run), []
    one, other = ((noise(100_000) + noise(60_000, seed)).encode() for seed in (1, 2))
    packers = storage.packer(run, key), storage.packer(run, key)
    for packer, value in zip(packers * 2, (one, other, other, one), strict=True):
        packed.append((unpack(await packer.pack([], {digest(value): value})), value))
    for segment, value in packed:
        assert await Spills(storage.blobs, run, key, Cache()).read(*segment.spilled.values()) == value


async def test_erasing_the_payload_that_others_are_based_on_keeps_them_and_nothing_of_it(mesh, small_pieces):
    run = (await mesh.run(ECHO, {"value": noise(60_000), "card": (card := noise(400, 9))})).id
    before, erased = await mesh.storage.journal(run), set(mesh.blobs())
    await archive.rewrite(mesh.storage, run, lambda piece: piece.redacting([0]))
    assert len(erased) == 1 and erased.isdisjoint(mesh.blobs()) and not await mesh.keys("journal/")
    assert await mesh.storage.journal(run) == before.redacting([0])
    bundle = await mesh.client.export(run)
    assert cellmesh.verify(bundle, mesh.home.trust()).verdict == "redacted"
    assert card[:40].encode() not in unpacked(bundle)


async def test_an_ending_is_read_from_the_head_and_no_part_can_be_swapped_or_dropped(mesh, small_pieces):
    run = await stepped(mesh)
    whole, ended = await mesh.storage.journal(run), await mesh.client.get(run)
    await mesh.archive()
    assert read_bundle(await mesh.client.export(run, wait=False)) == [whole]
    _, *parts = (file for _, file in sorted(mesh.blobs().items()))
    kept = {part: part.read_bytes() for part in parts}
    parts[1].write_bytes(kept[parts[0]])
    with pytest.raises(StoreError, match=f"{parts[1].name} has been changed"):
        await mesh.client.export(run)
    parts[1].write_bytes(kept[parts[1]])
    parts[-1].unlink()
    with pytest.raises(StoreError, match=f"{parts[-1].name} is not in the blob store"):
        await mesh.client.export(run)
    assert await mesh.client.wait(run) == ended
    parts[-1].write_bytes(kept[parts[-1]])


async def test_an_export_of_a_live_run_stops_where_it_stood_though_it_ends_and_is_archived(
    mesh, small_pieces
):
    run = await stepped(mesh, ended=False)
    stood, pieces = await mesh.storage.journal(run), family(mesh.storage, run)

    async def overtaken():
        yield await anext(pieces)
        await mesh.client.send("desk", "go")
        await mesh.finish(run)
        await mesh.archive()
        async for piece in pieces:
            yield piece

    bundle = [chunk async for chunk in bundled(overtaken())]
    assert read_bundle(bundle) == [stood]
    assert cellmesh.verify(bundle, mesh.home.trust()).verdict == "valid_so_far"


async def test_an_export_is_whole_wherever_its_pieces_are_cut(mesh, monkeypatch):
    run = (await mesh.run(SHARED, 1)).id
    whole = await mesh.storage.journal(run)
    for size in range(1, whole.size, whole.size // 20):
        monkeypatch.setattr("cellmesh.journal.pieces.PIECE_BYTES", size)
        await archive.rewrite(mesh.storage, run, lambda piece: piece)
        assert read_bundle(await mesh.client.export(run, wait=False)) == [whole]


async def test_an_export_that_a_redaction_overtakes_says_so(mesh, small_pieces, monkeypatch):
    run = await stepped(mesh)
    monkeypatch.setattr("cellmesh.coordinator.runs.spills.CACHE_BYTES", 0)
    await anext(pieces := family(mesh.storage, run))
    await archive.rewrite(mesh.storage, run, lambda piece: piece.redacting(range(99)))
    with pytest.raises(Unavailable, match="redacted or removed during its export"):
        [piece async for piece in pieces]


async def test_what_a_killed_archiver_wrote_goes_with_the_next_archive_or_redaction(mesh, small_pieces):
    storage, run = mesh.storage, await stepped(mesh)

    async def named():
        return set(blob_names(await mesh.store.get(keys.archived(run))))

    await storage.archives.write_whole(await storage.journal(run), None)
    await mesh.archive()
    assert set(mesh.blobs()) == await named()
    await storage.archives.write_whole(await storage.journal(run), None)
    next(iter(mesh.blobs().values())).with_name("~" + "0" * 16).write_bytes(b"half written")
    await archive.rewrite(storage, run, lambda piece: piece.redacting([0]))
    assert set(mesh.blobs()) == await named()


async def test_tidying_spares_the_archive_that_a_redaction_is_about_to_name(mesh):
    storage, run = mesh.storage, await mesh.echo()
    await mesh.archive()
    record = await mesh.store.get(keys.archived(run))
    coming = await storage.archives.write_whole((await storage.journal(run)).redacting([0]), None, record)
    await storage.archives.prune(run)
    await mesh.store.commit([coming])
    assert (await storage.journal(run)).redacted


async def test_a_run_that_fails_half_way_through_a_whole_export_is_left_out_whole(
    mesh, small_pieces, monkeypatch
):
    monkeypatch.setattr("cellmesh.journal.compression.STEP_BYTES", 1000)
    broken, _ = await stepped(mesh), await mesh.echo()
    await mesh.archive()
    part = max((name, file) for name, file in mesh.blobs().items() if broken in name)[1]
    kept = part.read_bytes()
    part.unlink()
    found = await mesh.audit()
    assert (found.problem, found.missing, found.bundles) == (None, [broken], {"complete": 1})
    part.write_bytes(kept)
