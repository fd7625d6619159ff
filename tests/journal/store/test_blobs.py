"""What both blob stores must do, and how each fails."""

import asyncio
import os
import random
import sys

import pytest

from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import StoreError, Unavailable
from tests.support.needs import free_port
from tests.support.s3 import S3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path)
    return f"{request.getfixturevalue('s3').address}/{tmp_path.name}"


@pytest.fixture
def blobs(root):
    return open_blobs(f"{root}/mesh")


async def test_a_blob_is_put_replaced_and_deleted(blobs):
    assert await blobs.get("run/a") is None
    for data in (b"one", b"", random.Random(1).randbytes(12_000_000)):
        await blobs.put("run/a", data)
        assert await blobs.get("run/a") == data
    await blobs.delete("run/a")
    await blobs.delete("run/a")
    assert await blobs.get("run/a") is None


async def test_the_folders_that_hold_something_are_found_among_many(blobs, monkeypatch):
    asked = [f"{top}/{n:02d}r" for top in ("runs", "logs/deep", "none") for n in range(0, 40, 2)]
    held = {"runs/00r", "runs/14r", "runs/16r", "runs/38r", "logs/deep/20r"}
    others = ["runs/01r", "runs/15r", "runs/21r", "runs/39r", "runs/02r0", "logs/22r"]
    names = [f"{folder}/{blob}" for folder in (*held, *others) for blob in ("a", "b")]
    await asyncio.gather(*(blobs.put(name, b"") for name in names))
    for page in 3, 1000:
        monkeypatch.setattr("cellmesh.journal.store.s3.PAGE", page)
        assert await blobs.occupied(asked) == held
    assert await blobs.occupied([]) == set()


async def test_deleting_a_folder_spares_its_lookalikes(blobs, root):
    inside = [f"runs/r1/{n}" for n in range(20)] + ["runs/r1/deep/er"]
    outside = ["runs/r10/a", "runs/r1.bundle"]
    neighbour = open_blobs(f"{root}/mesh2")
    await neighbour.put("runs/r1/0", b"kept")
    await asyncio.gather(*(blobs.put(name, b"x") for name in inside + outside))
    await blobs.delete_folder("runs/r1")
    await blobs.delete_folder("runs/r1")
    await blobs.delete_folder("runs/r1.bundle")
    assert [name for name in inside + outside if await blobs.get(name)] == outside
    assert await neighbour.get("runs/r1/0") == b"kept"


async def test_racing_writers_leave_one_whole_blob(blobs):
    versions = [bytes([n]) * 200_000 for n in range(2)]
    await asyncio.gather(*(blobs.put("a", version) for version in versions))
    assert await blobs.get("a") in versions


async def test_a_swap_writes_only_over_what_it_expects(blobs):
    assert not await blobs.swap("run/a", b"one", b"two") and await blobs.get("run/a") is None
    assert await blobs.swap("run/a", None, b"one")
    assert not await blobs.swap("run/a", None, b"two") and not await blobs.swap("run/a", b"other", b"two")
    assert await blobs.swap("run/a", b"one", b"two") and await blobs.get("run/a") == b"two"
    assert [name async for name in blobs.names("run")] == ["run/a"]


async def test_racing_swaps_lose_no_change(blobs):
    async def append(letter):
        while letter not in ((old := await blobs.get("a")) or b""):
            if await blobs.swap("a", old, (old or b"") + letter):
                return
            await asyncio.sleep(random.Random(letter).random() / 100)

    await asyncio.gather(*(append(bytes([letter])) for letter in b"abcd"))
    assert bytes(sorted(await blobs.get("a"))) == b"abcd"


async def test_an_s3_server_without_conditions_still_swaps(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    await test_a_swap_writes_only_over_what_it_expects(open_blobs(f"{s3.address}/{tmp_path.name}"))


@pytest.mark.parametrize(
    "name", ["", "..", "../a", "a/../../b", "a//b", "a/", ".", "a\\b", "é", "a\n", "a" * 256]
)
async def test_a_bad_name_is_refused(blobs, name):
    for call in (blobs.put(name, b""), blobs.get(name), blobs.delete(name), blobs.delete_folder(name)):
        with pytest.raises(StoreError, match="is not a blob name"):
            await call


async def test_an_absolute_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(StoreError, match="is not a blob name"):
        await open_blobs(str(tmp_path / "blobs")).put(str(tmp_path / "outside"), b"")
    assert list(tmp_path.iterdir()) == []


async def test_the_folder_syncs_the_file_and_then_each_directory_above_it(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(os.fstat(file).st_ino), fsync(file)))
    await open_blobs(str(tmp_path / "blobs")).put("run/a", b"x")
    assert synced == [(tmp_path / name).stat().st_ino for name in ("blobs/run/a", "blobs/run", "blobs", ".")]


async def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"the blob folder .*file failed on run/a: Not a directory"):
        await open_blobs(str(tmp_path / "file")).put("run/a", b"")


async def test_a_wrong_s3_secret_is_named_and_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(StoreError, match=r"refuses access \(SignatureDoesNotMatch\)") as raised:
        await open_blobs(s3.address).put("a", b"")
    assert "wrong-secret" not in str(raised.value)


async def test_a_missing_bucket_does_not_look_like_a_missing_blob(s3):
    with pytest.raises(StoreError, match="the bucket does not exist"):
        await open_blobs("s3://absent").get("a")


async def test_an_s3_server_that_is_down_is_unavailable(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match="check AWS_ENDPOINT_URL"):
        await open_blobs(s3.address).get("a")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StoreError, match=r"pip install '\.\[s3\]'"):
        open_blobs("s3://bucket")


async def test_the_blobs_under_a_folder_are_listed_at_any_depth(blobs):
    assert [name async for name in blobs.names("archive")] == []
    for name in ("archive/a/one", "archive/b/two", "archive/three", "archived/other"):
        await blobs.put(name, b"x")
    found = sorted([name async for name in blobs.names("archive")])
    assert found == ["archive/a/one", "archive/b/two", "archive/three"]
