import asyncio
import hashlib
import os
import pickle
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pytest

import cellmesh
from cellmesh import File
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.recording import transfers
from cellmesh.coordinator.lifecycle import relocation
from cellmesh.coordinator.lifecycle.archive_recovery import ArchiveRecovery
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, files
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import DeletePrefix
from tests.support.api import served
from tests.support.cli import Cli
from tests.support.runs import opened, until, write
from tests.support.upkeep import upkept

TEXT = "a line of the file\n" * 150
MAKE = "make: {type: skill, skill: make}"
READ = "read: {type: skill, skill: read, input: {file: '${{ nodes.make }}'}}"
PAIR = f"nodes: {{{MAKE}, {READ}}}\nedges: [{{from: make, to: read}}]"
GIVEN = "nodes: {read: {type: skill, skill: read, input: {file: '${{ input }}'}}}"


@dataclass
class Pair:
    first: File
    rest: list[File]


def make() -> File:
    file = File.create("data.txt")
    file.path.write_text(TEXT)
    return file


async def read(file: File) -> str:
    with file.open() as content:
        return content.read()


def reuse_a_path() -> Pair:
    made = []
    for text in ("one", "two", ""):
        (path := cellmesh.context().folder / "same.txt").write_text(text)
        made.append(File(path))
    path.unlink()
    return Pair(made[0], made[1:])


def change_one(pair: Pair):
    texts = [each.path.read_text() for each in (pair.first, *pair.rest)]
    with pair.first.open("a") as out:
        out.write("!")
    return {"texts": texts, "changed": pair.first, "same": pair.rest[0]}


class Report(pydantic.BaseModel):
    file: File
    other: int | File | None = 3


def report() -> Report:
    file = File.create("r.txt")
    report.unclosed = file.open("w")
    report.unclosed.write("OLD")
    return Report(file=file)


def edit_unseen(given: Report) -> Report:
    report.unclosed.close()
    before = os.stat(file := pickle.loads(pickle.dumps(given.file)))
    file.path.write_text(file.path.read_text().lower())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    return Report(file=file, other=file)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 500)


@pytest.fixture
async def mesh(tmp_path):
    async with upkept(tmp_path, skills=[make, read, reuse_a_path, change_one, report, edit_unseen]) as mesh:
        yield mesh
        assert not list(mesh.home.path.glob("scratch/*"))


def stored(mesh):
    return {name.split("/")[1] for name in mesh.blobs() if name.startswith("files/")}


async def redact(mesh, run, *flags):
    return await asyncio.to_thread(Cli(mesh.folder, CELLMESH_HOME=mesh.home.path).json, "redact", run, *flags)


async def test_a_file_passes_by_reference_outlasts_archiving_and_goes_with_its_run(mesh):
    run = await mesh.run(PAIR.replace("nodes: {", "metadata: {name: f, output: '${{ nodes }}'}\nnodes: {", 1))
    file = run.output["make"]
    assert (run.output["read"], file["sha256"]) == (TEXT, hashlib.sha256(TEXT.encode()).hexdigest())
    await mesh.archive()
    assert (await mesh.client.download(run.id, file, mesh.folder)).read_text() == TEXT
    new = mesh.folder / "new"
    await relocation.move(mesh.store, [mesh.storage.blobs.direct], FolderBlobs(new), accept_loss=False)
    assert len(list(new.glob("files/*/*"))) == 6
    async with connected(mesh.home, configure(blobs=str(new))) as moved:
        await sweep(moved, Retention(finished_run_days=1), clock.now() + 2 * DAY)
    assert (list(new.glob("files/*")), await mesh.keys("file"), await mesh.keys("run-file/")) == ([], [], [])


async def test_a_file_in_a_model_is_stored_again_when_only_its_content_has_changed(mesh):
    run = await mesh.run("""
        metadata: {name: edits, output: "${{ [nodes.a.other, nodes.c] }}"}
        nodes:
          a: {type: skill, skill: report}
          b: {type: skill, skill: edit_unseen, input: {given: "${{ nodes.a }}"}}
          c: {type: skill, skill: read, input: {file: "${{ nodes.b.other }}"}}
        edges: [{from: a, to: b}, {from: b, to: c}]
    """)
    assert run.output == [3, "old"]


async def test_a_file_is_a_copy_and_only_a_changed_one_is_stored_again(mesh):
    run = await mesh.run("""
        metadata: {name: copies, output: "${{ nodes }}"}
        nodes:
          a: {type: skill, skill: reuse_a_path}
          b: {type: skill, skill: change_one, input: {pair: "${{ nodes.a }}"}}
        edges: [{from: a, to: b}]
    """)
    a, b = run.output["a"], run.output["b"]
    assert (b["texts"], b["same"]) == (["one", "two", ""], a["rest"][0])
    assert (await mesh.client.download(run.id, b["changed"], mesh.folder)).read_text() == "one!"


@pytest.mark.parametrize("choice", [["--no-parents"], ["--node", "make", "--no-parents"]])
async def test_a_childs_file_serves_its_parent_after_the_child_is_archived_and_redacted(mesh, choice):
    write(
        mesh.folder, f"metadata: {{name: child, output: '${{{{ nodes.make }}}}'}}\nnodes: {{{MAKE}}}", "child"
    )
    run = await mesh.start(f"""
        nodes:
          make: {{type: subgraph, workflow: child.yaml}}
          wait: {{type: inbox, agent: desk}}
          {READ}
        edges: [{{from: make, to: wait}}, {{from: wait, to: read}}]
    """)
    await mesh.step(run, "message")
    await mesh.archive()
    await redact(mesh, (await mesh.entries(run, "child"))[0].detail["run"], *choice)
    await mesh.client.send("desk", "go")
    assert (await mesh.client.wait(run)).output == {"read": TEXT}


async def test_a_rerun_keeps_the_file_that_it_reused_until_it_is_redacted_too(mesh):
    old = await mesh.run(PAIR)
    untouched = await mesh.finish((await mesh.client.rerun(old.id)).id)
    assert (await redact(mesh, old.id, "--node", "make", "--no-reruns"))["files"] == 1
    again = await mesh.finish((await mesh.client.rerun(untouched.id, "read")).id)
    assert (again.output, len(stored(mesh))) == ({"read": TEXT}, 1)
    await sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
    assert stored(mesh) == set()


async def test_a_redaction_takes_a_file_from_the_reruns_too(mesh):
    old = await mesh.run(PAIR)
    await mesh.finish((await mesh.client.rerun(old.id)).id)
    await redact(mesh, old.id, "--node", "make")
    assert stored(mesh) == set()


async def test_an_erased_damaged_or_foreign_file_never_reaches_a_skill(mesh):
    run = await mesh.run(f"nodes: {{{MAKE}}}")
    file = run.output["make"]
    async with opened(mesh.folder, [read], tenant="other") as other:
        assert "is not in this mesh" in (await other.run(GIVEN, file)).error
    assert "expected a File" in (await mesh.run(GIVEN, file | {"$file": "0" * 32, "name": "../x"})).error
    mesh.blobs()[f"files/{files.name_of(file['$file'])}/000001"].write_bytes(bytes(500))
    damaged = await mesh.run(GIVEN, file)
    assert "has been changed or damaged" in damaged.error
    with pytest.raises(cellmesh.Conflict, match="has been changed or damaged"):
        await mesh.client.download(run.id, file, mesh.folder)
    assert not list(mesh.folder.glob("*data.txt")) + list(mesh.folder.glob(".*.part"))
    for each in (run, damaged):
        await redact(mesh, each.id)
    assert stored(mesh) == set()
    assert "it was erased" in (await mesh.run(GIVEN, file)).error


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="the system has no /dev/full")
@pytest.mark.parametrize("on_crash", ["rerun", "hold"])
async def test_a_disk_that_is_too_full_for_a_fetch_costs_no_attempt(mesh, monkeypatch, on_crash):
    opening, full = Path.open, [True, True]

    def open_(path, mode="r", *more, **options):
        return opening(
            Path("/dev/full") if mode == "wb" and full and full.pop() else path, mode, *more, **options
        )

    monkeypatch.setattr(Path, "open", open_)
    id = await mesh.start(PAIR.replace("skill: read,", f"skill: read, on_crash: {on_crash},"))
    await until(lambda: mesh.entries(id, "failed"))
    assert not await mesh.entries(id, "held") and (await mesh.finish(id)).output == {"read": TEXT}
    assert [entry.detail["fault"] for entry in await mesh.entries(id, "failed")] == ["unstarted"] * 2

    full += [True] * 100
    undone = "compensate: {type: skill, skill: make},"
    id = await mesh.start(PAIR.replace("skill: read,", f"skill: read, on_crash: {on_crash}, {undone}"))
    await mesh.step(id, "sleeping")
    await mesh.client.cancel(id)
    assert (await mesh.finish(id)).status == "cancelled" and await mesh.nodes(id, "completed") == ["make"]


@pytest.mark.parametrize(("module", "limit"), [(files, "MAX_FILE_BYTES"), (transfers, "MAX_FILES")])
async def test_the_size_and_the_number_of_files_have_limits(mesh, monkeypatch, module, limit):
    for allowed in (3, 2):
        monkeypatch.setattr(module, limit, allowed)
        run = await mesh.run("nodes: {a: {type: skill, skill: reuse_a_path}}")
        assert run.status == "completed" if allowed == 3 else "past the limit of 2" in run.error


async def test_archiving_deletes_an_upload_that_no_payload_names(mesh):
    run = await mesh.run(f"nodes: {{{MAKE}}}")
    await files.upload(mesh.storage, "default", [run.id], mesh.folder / "flow.yaml")
    await mesh.archive()
    assert stored(mesh) == {files.name_of(run.output["make"]["$file"])}


async def test_a_restored_store_finds_the_files_of_runs_that_were_archived_since(mesh):
    run = await mesh.run(f"nodes: {{{MAKE}}}")
    await mesh.archive()
    await mesh.store.commit([DeletePrefix(each) for each in ("file", "run-file/", "archived/")])
    await ArchiveRecovery(mesh.storage).run()
    assert (await mesh.client.download(run.id, run.output["make"], mesh.folder)).read_text() == TEXT


async def test_a_file_is_never_put_into_etcd(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address, [make], blobs=None) as mesh:
        assert "CELLMESH_BLOBS" in (await mesh.run(f"nodes: {{{MAKE}}}")).error
        assert await mesh.keys("blob/") == []


async def test_only_a_cleared_cell_serves_files_and_logs(tmp_path):
    secret = f"metadata: {{name: f, placement: {{clearance: secret}}}}\nnodes: {{{MAKE}}}"
    async with opened(tmp_path, [make]) as bench, served(tmp_path, clearance="public") as site:
        shop, public, hidden = (
            await site.client("shop"),
            await bench.run(f"nodes: {{{MAKE}}}"),
            await bench.run(secret),
        )
        assert (await shop.download(public.id, public.output["make"], tmp_path)).read_text() == TEXT
        with pytest.raises(cellmesh.NotFound):
            await shop.download(public.id, hidden.output["make"], tmp_path)
        with pytest.raises(cellmesh.Misplaced):
            await shop.download(hidden.id, hidden.output["make"], tmp_path)
        with pytest.raises(cellmesh.Misplaced):
            await anext(shop.logs(hidden.id))
