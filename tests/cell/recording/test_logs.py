import asyncio
import json
from pathlib import Path

import pytest

import cellmesh
from cellmesh.cell.recording.log_buffer import HEAD_CHARACTERS, TAIL_CHARACTERS
from cellmesh.cell.worker.stray_output import DROPPED
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import attempt_logs, clock
from cellmesh.journal.store.contract import scan
from tests.support.cli import Cli
from tests.support.runs import opened, write
from tests.support.upkeep import upkept

TALKERS = Path(__file__).with_name("talkers.py")
TOKEN, PEM = "s3cr3t-t0ken-value", "-----BEGIN KEY-----\nMIIEvQIBADANBgkq\n-----END KEY-----"


def node(skill, **input):
    return json.dumps({"type": "skill", "skill": skill, "input": input})


async def lines(bench, run, name=None):
    return [line async for line in bench.client.logs(run, name)]


async def texts(bench, run, name=None):
    return [line.text for line in await lines(bench, run, name)]


async def in_store(mesh):
    return sum([len(item.value) async for item in scan(mesh.store, "log/")])


async def test_steps_side_by_side_keep_their_own_lines_and_can_be_followed_into_children(tmp_path):
    write(tmp_path, f"nodes: {{c: {node('say', text='C', gate=str(tmp_path / 'gate'))}}}", "child")
    a, b = node("say_async", text="A"), node("say_async", text="B")
    async with opened(tmp_path, TALKERS) as bench:
        run = await bench.start(f"nodes: {{a: {a}, b: {b}, sub: {{type: subgraph, workflow: child.yaml}}}}")
        followed = []
        async for line in bench.client.logs(run, "sub", follow=True):
            followed.append((line.node, line.source, line.text))
            (tmp_path / "gate").touch()
        assert followed == [("sub/c", "stdout", "C"), ("sub/c", "stderr", "done with C")]
        assert [await texts(bench, run, name) for name in "abc"] == [
            ["A"] * 3,
            ["B"] * 3,
            ["C", "done with C"],
        ]
        forked = await bench.run(f"nodes: {{a: {node('say_forked', text='F')}}}")
        assert await texts(bench, forked.id) == ["F", "F"]
        with pytest.raises(cellmesh.NotFound, match="no step 'd'"):
            await lines(bench, run, "d")


async def test_no_secret_is_kept_and_a_crash_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("PEM", PEM)
    config = tmp_path / "cell.json"
    config.write_text(json.dumps({"secrets": {"token": {"env": "TOKEN"}, "pem": {"env": "PEM"}}}))
    async with opened(tmp_path, TALKERS, config=config) as bench:
        found = await lines(bench, (await bench.run(f"nodes: {{a: {node('leak')}}}")).id)
        crashed = await bench.run(f"nodes: {{a: {node('crash_once')}}}")
        assert crashed.output == {"a": "the very last"}
        assert {"from a child", "about to crash"} <= set(await texts(bench, crashed.id))
    assert [line.text for line in found[:4]] == ["***"] * 4
    assert found[4].text.strip("x") == " [cut]"
    assert [line.text for line in found if line.source == "warning"] == ["shop: using ***"]
    traceback = "\n".join(line.text for line in found if line.source == "traceback")
    assert all(each in traceback for each in ("KeyError: '***'", "direct cause", "talkers.py", "no luck"))
    assert not [line for line in found if TOKEN[:6] in line.text or line.source == "stderr"]


async def test_native_output_of_a_shared_worker_is_masked_and_kept_only_if_it_is_one_steps(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("TOKEN", TOKEN)
    config = tmp_path / "cell.json"
    config.write_text(json.dumps({"secrets": {"token": {"env": "TOKEN"}}}))
    paired = node("write_natively", together=True)
    async with opened(tmp_path, TALKERS, config=config) as bench:
        alone = await bench.run(f"nodes: {{a: {node('write_natively')}}}")
        both = await bench.run(f"nodes: {{a: {paired}, b: {paired}}}")
        assert capfd.readouterr() == ("native ***\n", "native ***\n" * 2)
        assert await texts(bench, alone.id) == ["native ***"]
        assert await texts(bench, both.id) == [DROPPED.strip()] * 2


@pytest.mark.parametrize("blobs", ["home/blobs", None])
async def test_a_flood_keeps_its_ends_and_does_not_fill_etcd(tmp_path, etcd_address, blobs):
    async with upkept(tmp_path, etcd_address, TALKERS, blobs) as mesh:
        run = await mesh.run(f"nodes: {{a: {node('flood', count=5000)}}}")
        found = await lines(mesh, run.id)
        assert 0 < await in_store(mesh) < attempt_logs.INLINE_BYTES + 200
        assert await mesh.keys("blob/") == []
    [gap] = [line.text for line in found if line.source == "cellmesh"]
    assert (found[0].text.split()[0], found[-1].text.split()[0]) == ("0", "4999")
    assert gap == f"lines left out: {5000 - len(found) + 1:,}"
    assert sum(len(line.text) for line in found) < HEAD_CHARACTERS + TAIL_CHARACTERS
    assert (len(found) > 2000) == bool(blobs)


async def test_logs_leave_the_store_with_the_journal_and_go_by_redaction_and_retention(tmp_path):
    steps = {"a": node("say", text="ada"), "b": node("flood", count=300), "c": node("say", text="cy")}
    steps |= {"d": node("flood", count=300), "quiet": node("flood", count=0)}
    async with upkept(tmp_path, skills=TALKERS) as mesh:
        run = (await mesh.run(f"nodes: {{{', '.join(f'{k}: {v}' for k, v in steps.items())}}}")).id
        assert len(await mesh.keys("log/")) == 4
        before, late = await lines(mesh, run), (await attempt_logs.read_logs(mesh.storage, run))[0]
        await mesh.archive()
        assert await lines(mesh, run) == before
        assert await in_store(mesh) < 50
        only_in_the_log = (await texts(mesh, run, "b"))[7].split()[1]
        cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
        erased = await asyncio.to_thread(cli.json, "redact", run, "--node", "a", "--text", only_in_the_log)
        await attempt_logs.write_log(mesh.storage, run, None, late)
        assert (erased["logs"], {line.node for line in await lines(mesh, run)}) == (2, {"c", "d"})
        assert (
            len([name for name in mesh.blobs() if name.startswith("logs/")]),
            len(await mesh.keys("log/")),
        ) == (2, 1)
        await sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
        assert ([name for name in mesh.blobs() if name.startswith("logs/")], await mesh.keys("log/")) == (
            [],
            [],
        )
