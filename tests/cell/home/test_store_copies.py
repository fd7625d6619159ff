"""A copy of a SQLite store must not use its original's blob store."""

import shutil

import pytest

from tests.support.cli import Cli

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
    copy("blobs", "move", tmp_path / "own")
    copy("redact", run, env={"CELLMESH_BLOBS": tmp_path / "own"})
    assert first.json("show", run)["output"] == "x" * 100_000
    first("run", "flow.yaml", "--input", "@input.json")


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
