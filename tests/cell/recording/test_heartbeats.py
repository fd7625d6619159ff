import json
import shutil
from pathlib import Path

import cellmesh
from cellmesh.coordinator.runs import attempt_logs
from tests.support.cells import mesh
from tests.support.needs import ROOT
from tests.support.runs import opened, until
from tests.support.upkeep import upkept


async def test_the_next_attempt_gets_the_last_details_and_a_held_step_shows_them_masked(
    tmp_path, monkeypatch
):
    seen, writes, write_beat = [], [], attempt_logs.write_beat

    async def count():
        context = cellmesh.context()
        seen.append(context.last_heartbeat)
        if context.attempt == 1:
            for number in range(1000):
                context.heartbeat({"at": number, "url": "db://a:b@c", "token": context.secrets["token"]})
        context.heartbeat()
        if context.attempt < 3:
            raise OSError("not yet")

    monkeypatch.setattr(attempt_logs, "write_beat", lambda *given: writes.append(1) or write_beat(*given))
    monkeypatch.setenv("TOKEN", "s3cr3t-t0ken")
    (config := tmp_path / "cell.json").write_text(json.dumps({"secrets": {"token": {"env": "TOKEN"}}}))
    last = {"at": 999, "url": "db://a:b@c", "token": "***"}
    async with opened(tmp_path, [count], config=config) as bench:
        run = await bench.start(
            "nodes: {a: {type: skill, skill: count, retry: {attempts: 2, backoff: 1ms}, on_failure: hold}}"
        )
        shown = (await bench.step(run, "held")).heartbeat
        assert (shown.attempt, shown.details) == (2, last)
        await bench.client.resolve(run, "retry")
        await bench.finish(run)
    assert seen == [None, last, last]
    assert len(writes) < 10


async def test_a_completed_step_leaves_no_heartbeat_and_a_failed_one_none_past_archiving(tmp_path):
    def beat(fail):
        cellmesh.context().heartbeat(1)
        if fail:
            cellmesh.context().heartbeat("x" * 20_000)

    step = "nodes: {a: {type: skill, skill: beat, input: {fail: '${{ input }}'}}}"
    async with upkept(tmp_path, skills=[beat]) as upkeep:
        await upkeep.run(step, False)
        assert await upkeep.keys("log/") == []
        failed = await upkeep.run(step, True)
        assert "past the limit of 16,384" in failed.error
        assert len(await attempt_logs.read_beats(upkeep.storage, failed.id)) == 1
        await upkeep.archive()
        assert await attempt_logs.read_beats(upkeep.storage, failed.id) == {}


async def test_the_nightly_example_goes_on_from_its_heartbeat_on_another_cell(tmp_path, etcd_address):
    shutil.copytree(ROOT / "examples/nightly", tmp_path, dirs_exist_ok=True)
    skills = tmp_path / "skills.py"
    # The first attempt stands still half way, so that the kill cannot come too late.
    pause = (
        "context.heartbeat(done); context.attempt == 1 and done['rows'] > 15000 and context.cancelled.wait()"
    )
    skills.write_text(skills.read_text().replace("context.heartbeat(done)", pause))
    async with mesh(tmp_path, etcd_address) as cells:
        both = {cell.name: cell for cell in await cells.several("ab", skills=skills, lease=3)}
        run = (
            await cells.client.start(Path(tmp_path, "nightly.yaml"), {"day": "2026-03-01", "rows": 40000})
        ).id

        async def half_way():
            steps = (await cells.client.get(run)).steps
            return next((s for s in steps if s.heartbeat and s.heartbeat.details["rows"] > 15000), None)

        step = await until(half_way)
        both.pop(step.cell).kill()
        ended = await cells.finish(run)
        [other] = both.values()
        logs = [(line.cell, line.text) async for line in cells.client.logs(run, "load")]
        assert logs[-1] == (other.name, f"nightly: loading from row {step.heartbeat.details['rows']}")
        report = await cells.client.download(run, ended.output["by_shop"], tmp_path)
        assert (ended.output["rows"], len(report.read_text().splitlines())) == (40000, 6)

        failed = await cells.run(
            "nodes: {bad: {type: skill, skill: export_sales, input: {day: private, rows: 1}}}"
        )
        await other.says(f"run {failed.id} of 'flow' failed (last failure: 'bad', attempt 1)")
        assert "private" not in other.log
        assert "loading from row" not in other.log
