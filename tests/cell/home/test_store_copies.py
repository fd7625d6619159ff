"""Neither a new store nor a copy of a SQLite store may use another store's blob store."""

import asyncio
import shutil

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs.probes import Taken
from tests.support.cli import Cli
from tests.support.upkeep import upkept

pytestmark = pytest.mark.tampers  # The blob store is not in the home, where a replay would look.

FLOW = """
cellmesh: 1
metadata: {name: echo, output: "${{ input.text }}"}
nodes: {fair: {type: gate, effects: {customer: 0.3}}}
"""


@pytest.fixture
def pair(tmp_path):
    """A mesh whose run has a payload in the blob store, and a copy of its home."""
    (tmp_path / "flow.yaml").write_text(FLOW)
    (tmp_path / "input.json").write_text(f'{{"text": "{"x" * 100_000}"}}')
    first, copy = (
        Cli(tmp_path, CELLMESH_HOME=tmp_path / name, CELLMESH_BLOBS=tmp_path / "blobs")
        for name in ("first", "copy")
    )
    run = first.json("run", "flow.yaml", "--input", "@input.json")["run"]
    shutil.copytree(first.home, copy.home)
    return first, copy, run


def test_it_is_refused_until_it_has_a_blob_store_of_its_own(pair, tmp_path):
    first, copy, run = pair
    for command in (("redact", run), ("run", "flow.yaml", "--input", "@input.json")):
        refused = copy(*command, status=None)
        assert refused.returncode and f"a copy of {first.home / 'store.db'}" in refused.stderr
    assert "a copy of" in copy("doctor", status=1).stdout
    assert "a copy of" in copy("blobs", "move", tmp_path / "blobs", status=2).stderr
    copy("blobs", "move", tmp_path / "own")
    copy("redact", run, env={"CELLMESH_BLOBS": tmp_path / "own"})
    assert first.json("show", run)["output"] == "x" * 100_000
    first("run", "flow.yaml", "--input", "@input.json")


def test_it_is_refused_after_the_original_has_moved(pair, tmp_path):
    first, copy, run = pair
    moved = Cli(tmp_path, CELLMESH_HOME=tmp_path / "moved", CELLMESH_BLOBS=tmp_path / "blobs")
    first.home.rename(moved.home)
    moved("show", run)
    shutil.copytree(copy.home, first.home)
    for backup in (copy, first):
        assert f"a copy of {moved.home / 'store.db'}" in backup("redact", run, status=2).stderr
    shutil.rmtree(moved.home)
    assert first.json("show", run)["output"] == "x" * 100_000


@pytest.mark.parametrize("fate", ["deleted", "damaged", "replaced"])
def test_it_takes_the_place_of_an_original_that_is_gone(pair, fate):
    first, copy, run = pair
    if fate == "damaged":
        (first.home / "store.db").write_bytes(b"not a database" * 1000)
    else:
        shutil.rmtree(first.home)
    if fate == "replaced":
        first("run", "flow.yaml", "--input", "@input.json", env={"CELLMESH_BLOBS": ""})
    assert copy.json("show", run)["output"] == "x" * 100_000


TAKEN = "belongs to another store"
RUN = ("run", "flow.yaml", "--input", "@input.json")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", ["file", "namespace", "probes without an id"])
def test_a_mistyped_store_is_refused_before_anything_is_written(pair, tmp_path, kind, request):
    first, _, run = pair
    typo = tmp_path / "typo.db"
    if kind == "namespace":
        typo = request.getfixturevalue("etcd_address")
    if kind == "probes without an id":
        for probe in list(tmp_path.glob("blobs/probe/*")):
            probe.rename(probe.with_suffix(""))
    before = contents(tmp_path / "blobs")
    first("upgrade", "--store", typo, status=2)
    for command in (RUN, ("recover",), ("blobs", "move", tmp_path / "blobs")):
        assert TAKEN in first(*command, "--store", typo, status=2).stderr
    assert contents(tmp_path / "blobs") == before and not (tmp_path / "typo.db").exists()
    assert first.json("show", run)["output"] == "x" * 100_000


def test_a_store_that_began_elsewhere_cannot_come_to_anothers_blob_store(pair, tmp_path):
    first, _, _ = pair
    second, own = ("--store", tmp_path / "second.db"), {"CELLMESH_BLOBS": tmp_path / "own"}
    first("runs", *second, env=own)
    assert TAKEN in first(*RUN, *second, status=2).stderr
    assert TAKEN in first("doctor", *second, status=1).stdout
    assert TAKEN in first("blobs", "move", tmp_path / "blobs", *second, env=own, status=2).stderr


async def test_a_store_on_etcd_leaves_the_blobs_of_the_homes_own_store_alone(tmp_path, etcd_address):
    async with upkept(tmp_path) as mesh:
        await mesh.echo()
        await mesh.archive()
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home", CELLMESH_STORE=etcd_address)
    assert cli.json("recover")["recovered"] == []
    assert cli.json("blobs", "move", tmp_path / "own")["copied"] == 0


async def test_a_new_store_takes_over_from_a_lost_one_when_told_to(tmp_path):
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home", CELLMESH_STORE=tmp_path / "new.db")
    async with upkept(tmp_path) as lost:
        run = await lost.echo()
        await lost.archive()
        cli("blobs", "move", "--take-over", lost.home.blobs_address)
        assert await lost.storage.blobs.is_foreign()
    assert cli.json("recover")["recovered"] == [run]
    cli("export", "--all", "-o", "all")
    assert cli.json("audit", "all", "--root", cli.home / "root.pub")["runs"] == 1


async def test_cells_of_one_new_store_share_a_blob_store_and_those_of_two_do_not(tmp_path):
    home, blobs = Home(tmp_path / "home").create(), str(tmp_path / "blobs")

    async def adopt():
        async with connected(home, configure(blobs=blobs)) as storage:
            return await storage.blobs.writable()

    async with connected(home, configure(store=str(tmp_path / "other.db"), blobs=blobs)) as other:
        assert all(await asyncio.gather(*(adopt() for _ in range(4))))
        with pytest.raises(Taken):
            await other.blobs.writable()
