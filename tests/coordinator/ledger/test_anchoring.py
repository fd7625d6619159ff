"""The export of a run that no checkpoint covers yet."""

import asyncio
import shutil

from cellmesh import verify
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cell.service.runs import anchoring
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.runs.background import turn
from tests.support.cli import Cli
from tests.support.runs import until, write
from tests.support.upkeep import WAITS


async def is_anchored(mesh, run):
    report = verify(await mesh.client.export(run), mesh.home.trust())
    assert report.problem is None
    return report.anchored


def give_up_the_key(mesh):
    key = ledger_identity(mesh.home)
    shutil.rmtree(mesh.home.path / "ledger")
    mesh.home.root_key_file.unlink()
    return key


async def test_a_home_with_the_key_signs_for_a_family_and_for_a_live_run(mesh):
    assert await is_anchored(mesh, (await mesh.finish(await mesh.family())).id)
    waiting = await mesh.start(WAITS)
    assert await is_anchored(mesh, waiting)
    await mesh.client.send("desk", "go")
    await mesh.finish(waiting)
    assert await is_anchored(mesh, waiting)


async def test_a_run_that_is_covered_leaves_the_queue_alone(mesh):
    assert await is_anchored(mesh, run := await mesh.echo())
    await mesh.echo()
    assert await is_anchored(mesh, run) and await sequencer.first_waiting(mesh.storage)


async def test_a_home_without_the_key_waits_only_for_a_cell_that_has_it(etcd_mesh, monkeypatch, caplog):
    mesh, session = etcd_mesh, await etcd_mesh.session()
    key = give_up_the_key(mesh)
    monkeypatch.setattr(anchoring, "WAIT_SECONDS", 3600)
    assert not await is_anchored(mesh, await mesh.echo())
    assert "neither this home nor a serving cell has the ledger's key" in caplog.text
    serving = asyncio.create_task(sequencer.keep_sequencing(mesh.storage, session, key))
    try:
        await until(lambda: sequencer.is_served(mesh.storage))
        assert await is_anchored(mesh, await mesh.echo())
    finally:
        serving.cancel()
        await asyncio.wait([serving])


async def test_a_stuck_ledger_is_waited_for_once(mesh, monkeypatch, caplog):
    monkeypatch.setattr(anchoring, "WAIT_SECONDS", 0.1)
    run = (await mesh.finish(await mesh.family())).id
    async with turn(mesh.store, "ledger", (await mesh.session()).lease):
        assert not await is_anchored(mesh, run)
    assert caplog.text.count("no checkpoint has covered it within 0.1 s") == 1


def test_the_command_says_when_a_bundle_has_no_anchor(tmp_path):
    cli, flow = Cli(tmp_path), str(write(tmp_path, "nodes:\n  check: {type: conditional, if: 'true'}\n"))
    first = cli.json("run", flow)["run"]
    assert cli.json("export", first, "-o", "/dev/null")["anchored"]
    second = cli.json("run", flow)["run"]
    (tmp_path / ".cellmesh/ledger/ledger.key").write_text("damaged")
    said = cli("export", second, "-o", "bundle").stderr
    assert "ledger.key" in said and "The bundle is not anchored" in said
