"""The commands of the backup guide lose no run, and repeat no step that nobody released."""

import json
import re
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from cellmesh.cell.runtime import recovery
from cellmesh.coordinator.runs import keys, posting
from tests.support.cells import SKILLS, mesh
from tests.support.cli import Cli, environment
from tests.support.etcd import HOW, Etcd
from tests.support.needs import ROOT, program
from tests.support.runs import until, write
from tests.support.stage import call

GUIDE = (ROOT / "docs/guides/backup-and-restore.md").read_text()
LEASE = 5
CHILD = "{type: subgraph, workflow: child.yaml}"


def step(gate=None, size=0):
    return f"{{type: skill, skill: work, input: {json.dumps({'gate': gate, 'size': size})}}}"


def chain(*nodes):
    edges = [f"{{from: n{n}, to: n{n + 1}}}" for n in range(len(nodes) - 1)]
    named = ", ".join(f"n{n}: {node}" for n, node in enumerate(nodes))
    return f"nodes: {{{named}}}\nedges: [{', '.join(edges)}]"


class Site:
    """A store, and an operator who follows the guide."""

    def __init__(self, folder, etcd):
        self.folder, self.etcd, self.address = folder, etcd, etcd and etcd.address
        self.env = {"CELLMESH_HOME": folder / "home", "STORE": folder / "home/store.db"}
        self.env["CELLMESH_BLOBS"] = folder / "home/blobs"
        if etcd is None:
            program("sqlite3", "apt-get install sqlite3")
        else:
            (member,) = etcd.members
            self.env |= {
                "CELLMESH_STORE": etcd.address,
                "ENDPOINT": member.target,
                "DATA": folder / "etcd/member0",
            }
            self.env |= {"NAME": member.name, "PEER_URL": member.peer_url}
            self.env |= {"CLUSTER": f"{member.name}={member.peer_url}"}
            self.env["PATH"] = f"{environment()['PATH']}:{Path(program('etcdctl', HOW)).parent}"
        self.cli = Cli(folder, **self.env)

    def follow(self, title, status=0):
        title = title.format("etcd" if self.etcd else "SQLite")
        script = textwrap.dedent(re.search(rf"# {title}\n(.*?)```", GUIDE, re.DOTALL)[1])
        return call("bash", "-ec", script, cwd=self.folder, env=environment(**self.env), status=status)

    def restore(self):
        if self.etcd:
            self.etcd.kill()
        self.follow("Restore {}")
        if self.etcd:
            self.etcd.start()


@pytest.fixture(params=["sqlite", "etcd"])
def site(request, tmp_path):
    with ExitStack() as stack:
        yield Site(
            tmp_path, stack.enter_context(Etcd(tmp_path / "etcd")) if request.param == "etcd" else None
        )


async def archived(cells, *runs):
    store = cells.storage.store
    for run in runs:

        async def tidied(run=run):
            return await store.get(keys.archived(run)) and not await store.get(keys.sealed(run))

        await until(tidied)


async def test_a_restore_loses_no_run_and_holds_the_unfinished(site):
    cli, folder = site.cli, site.folder
    write(folder, chain(step("after")), "child")
    async with mesh(folder, site.address) as cells:
        await cells.add("a", lease=LEASE)
        before = (await cells.run(chain(step()), {"customer": "customer-4711"})).id
        await archived(cells, before)
        # Its large result is a blob of its own, which archiving deletes.
        ends = await cells.start(chain(step(size=50_000), step("after")), key="order-1")
        taker = await cells.start(chain(step("after"), "{type: inbox, agent: billing}"))
        goes_on = await cells.start(chain(step(), step("after"), step("released")))
        unwanted = await cells.start(chain(step("released"), step()))
        parent = await cells.start(chain(CHILD, step("released")))
        late_parent = await cells.start(chain(step("after"), CHILD, step("released")))
        await cells.client.send("billing", {"paid": True}, id="payment-1")
        await until(lambda: len(cells.effects()) >= 9)
        cli("checkpoint", "-o", "before.checkpoint")
        site.follow("Back up {}")

        assert "is running on this store" in site.follow("Recover", status=2).stderr
        cells.open_gate("after")
        marked = "metadata: {name: flow, attributes: {steps: '${{ size(nodes) }}'}}\n"
        after = (await cells.run(marked + chain(step(), CHILD))).id
        for run, node in ((goes_on, "n2"), (parent, "n1"), (late_parent, "n2")):
            await cells.effect(run=run, node=node)
        unfinished = {goes_on, unwanted, parent, late_parent}
        ended = {effect["run"] for effect in cells.effects()} - unfinished
        await archived(cells, *ended)
        assert len(ended) == 7 and {before, ends, taker, after} < ended
        cli("redact", before, "--text", "customer-4711")
        journals = {run: (await cells.storage.journal(run)).entries for run in ended}
        cli("checkpoint", "-o", "after.checkpoint")
    effects = cells.effects()

    site.restore()
    said = site.follow("Recover").stdout
    assert "Recovered 6 runs" in said
    assert f"but {late_parent} will start it anew" in said
    again = cli.json("recover")
    assert (set(again["held"]), again["recovered"]) == (unfinished, [])

    async with mesh(folder, site.address) as cells:
        await cells.add("a")
        cells.open_gate("released")
        for run in ended:
            assert (await cells.client.get(run)).status == "completed"
            assert (await cells.storage.journal(run)).entries == journals[run]
        assert (await cells.storage.journal(before)).redacted
        assert [run.id for run in (await cells.client.runs(attributes={"steps": 2})).runs] == [after]
        assert [run.id for run in (await cells.client.runs(key="order-1")).runs] == [ends]
        assert await cells.start(chain(step(size=50_000), step("after")), key="order-1") == ends
        await cells.client.cancel(unwanted)
        await cells.client.send("billing", "the next", id="payment-2")
        text = "metadata: {name: flow, output: '${{ nodes.n0 }}'}\n" + chain("{type: inbox, agent: billing}")
        assert (await cells.run(text)).output == "the next"
        assert {run.id for run in (await cells.client.runs(status="held")).runs} == unfinished
        assert cells.effects() == effects

        assert cli.json("release", goes_on) == {"released": [goes_on]}
        await cells.finish(goes_on)
        repeated = cells.effects()[len(effects) :]
        assert [(each["run"], each["node"]) for each in repeated] == [(goes_on, "n1"), (goes_on, "n2")]
        assert {each["effect_key"] for each in repeated} <= {each["effect_key"] for each in effects}
        cli("release", "--all")
        for run in unfinished:
            assert (await cells.finish(run)).status == ("cancelled" if run == unwanted else "completed")
        repeated = cells.effects()[len(effects) :]
        assert not {each["run"] for each in repeated} & {unwanted, *ended}
        assert {each["run"] for each in repeated} - unfinished  # The late parent's second child.
        assert {each["effect_key"] for each in repeated} <= {each["effect_key"] for each in effects}

        cli("export", "--all", "-o", "all.export")
        audit = ["audit", "all.export", "--root", "home/root.pub", "--since"]
        assert "complete: 13 runs" in cli(*audit, "before.checkpoint").stdout
        cli(*audit, "after.checkpoint", status=1)


async def test_a_grandchild_that_the_snapshot_lacks_is_started_again_with_its_effect_keys(tmp_path):
    site = Site(tmp_path, None)
    write(tmp_path, chain(step()), "grandchild")
    write(tmp_path, chain(CHILD.replace("child", "grandchild")), "child")
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        parent = await cells.start(chain("{type: inbox, agent: desk}", CHILD, CHILD, step("released")))
        await cells.step(parent, "message")
        site.follow("Back up {}")
        await cells.client.send("desk", None)
        await cells.effect(run=parent)
        first, second = (each["run"] for each in cells.effects()[:2])
        await archived(cells, first, second)  # Else a child might come back without its own.
    site.restore()
    site.cli("recover")
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        cells.open_gate("released")
        await cells.client.send("desk", None)
        await cells.client.resume(parent)
        await cells.finish(parent)
        effect_keys = [each["effect_key"] for each in cells.effects()]
        assert (effect_keys[3:], len(set(effect_keys))) == (effect_keys[:3], 3)
        assert cells.effects()[3]["run"] != first


async def test_a_damaged_bundle_is_named_and_its_run_stays_held(tmp_path):
    site = Site(tmp_path, None)
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        run = await cells.start(chain(step("after"), "{type: inbox, agent: billing}"))
        await cells.client.send("billing", "x" * 50_000, id="large")
        await cells.effect(run=run)
        site.follow("Back up {}")
        cells.open_gate("after")
        await archived(cells, run)
        await until(lambda: not list(tmp_path.glob("home/blobs/messages/*")))
    bundle = max(tmp_path.glob("home/blobs/archive/*/*/*"), key=lambda file: file.stat().st_size)
    bundle.write_bytes(bundle.read_bytes()[:-1])
    site.restore()
    assert (
        "CELLMESH_BLOBS" in site.cli("recover", status=2, env={"CELLMESH_BLOBS": tmp_path / "other"}).stderr
    )
    report = site.cli.json("recover", status=1)
    assert (report["held"], len(report["dropped_messages"])) == ([run], 1)
    assert ["has been changed or damaged" in cause for cause in report["refused"].values()] == [True]


@pytest.mark.parametrize("by_client", [False, True])
async def test_a_release_frees_a_run_with_its_children_and_no_other(tmp_path, by_client):
    write(tmp_path, chain(step("never")), "child")
    async with mesh(tmp_path) as cells:
        cell = await cells.add("a")
        parent = await cells.start(chain(CHILD))
        child = (await cells.effect())["run"]
        other = await cells.start(chain(step("never")))
        cell.kill()
        assert set((await recovery.recover(cells.storage, print)).held) == {parent, child, other}
        if by_client:
            await cells.client.resume(parent)
        else:
            assert set(await recovery.release(cells.storage, {parent})) == {parent, child}
        assert (await cells.client.get(child)).status != "held"
        with pytest.raises(recovery.Conflict, match=f"no run {parent} is held"):
            await recovery.release(cells.storage, {parent, other})
        assert (await cells.client.get(other)).status == "held"


async def interrupted_family(cells):
    """A run and its grandchild, whose step was under way when their cell died."""
    write(cells.folder, chain(step("again")), "grandchild")
    write(cells.folder, chain(CHILD.replace("child", "grandchild")), "child")
    cell = await cells.add("a")
    parent = await cells.start(chain(CHILD))
    grandchild = (await cells.effect())["run"]
    cell.kill()
    cells.open_gate("again")
    return parent, grandchild


async def test_the_children_of_a_run_that_was_cancelled_while_held_repeat_no_step(tmp_path):
    async with mesh(tmp_path) as cells:
        parent, grandchild = await interrupted_family(cells)
        await recovery.recover(cells.storage, print)
        await cells.add("b")
        await cells.client.cancel(parent)
        await recovery.release(cells.storage, {grandchild})  # A cell may take it up before its parents.
        assert (await cells.client.wait(grandchild, timeout=30)).status == "cancelled"
        await recovery.release(cells.storage, {parent})
        assert (await cells.finish(parent)).status == "cancelled"
        assert len(cells.effects()) == 1


async def test_children_hear_of_a_pause_and_a_cancel_while_no_cell_is_live(tmp_path):
    async with mesh(tmp_path) as cells:
        parent, grandchild = await interrupted_family(cells)
        await recovery.outwait_cells(cells.storage.store, print)
        await cells.client.pause(parent)
        assert (await posting.load_state(cells.storage, grandchild)).run.paused
        await cells.client.cancel(parent)
        assert (await posting.load_state(cells.storage, grandchild)).run.verdict == "cancelled"
        await cells.add("b")
        assert (await cells.finish(parent)).status == "cancelled"
        assert len(cells.effects()) == 1


async def test_resume_leaves_a_restored_run_held_unless_it_is_named(tmp_path):
    write(tmp_path, chain(step("released")), "child")
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home", TEST_MESH_FOLDER=tmp_path)
    async with mesh(tmp_path) as cells:
        cell = await cells.add("a")
        held = await cells.start(chain(CHILD))
        await cells.effect()
        cell.kill()
        await recovery.recover(cells.storage, print)
        cells.open_gate("released")
        fresh = await cells.start(chain(step()))
        said = cli("resume", "--skills", SKILLS).stderr
        assert f"run {held} stays held" in said and f"run {fresh} completed" in said
        assert "cellmesh release" in cli("pause", held, "--lift", status=2).stderr
        assert [(await cells.client.get(held)).status, len(cells.effects())] == ["held", 2]
        assert cli.json("resume", held, "--skills", SKILLS)["status"] == "completed"


async def test_runs_that_waited_in_a_queue_come_back_ended_or_in_their_place(tmp_path):
    site, head = Site(tmp_path, None), "metadata: {name: flow, concurrency: {limit: 1}}\n"
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        runs = [await cells.start(head + chain(step(gate))) for gate in ("after", None, "released", None)]
        await cells.effect(run=runs[0])
        site.follow("Back up {}")
        await cells.client.migrate(
            runs[1], write(tmp_path, head.replace("flow", "fixed") + chain(step(None)))
        )
        cells.open_gate("after")
        await archived(cells, *runs[:2])
    site.restore()
    report = site.cli.json("recover")
    assert (report["recovered"], report["held"]) == (runs[:2], runs[2:])
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        await recovery.release(cells.storage, None)
        assert (await cells.client.get(runs[3])).status == "waiting"
        assert [(run.id, run.migrations) for run in (await cells.client.runs(workflow="fixed")).runs] == [
            (runs[1], 1)
        ]
        cells.open_gate("released")
        for run in runs:
            assert (await cells.finish(run)).status == "completed"
        assert [len(cells.effects(run=run)) for run in (*runs[:2], runs[3])] == [1, 1, 1]
