import asyncio

import cellmesh
from tests.support.cli import Cli
from tests.support.runs import write

HASH = "{type: service_call, service: security, op: hash, input: {value: a}, delay: %s}"


async def test_a_run_that_skips_time_is_a_test_and_moves_no_other_run(tmp_path):
    cli = Cli(tmp_path)
    write(tmp_path, f"nodes: {{sum: {HASH % '1d'}}}", "short")
    write(tmp_path, "nodes: {call: {type: subgraph, workflow: short.yaml, delay: 400d}}")
    async with cellmesh.open(tmp_path / ".cellmesh") as mesh:
        real = await mesh.start(tmp_path / "short.yaml")
        refusal = await asyncio.to_thread(cli, "run", "flow.yaml", "--skip-time", status=2)
        assert "needs a mesh to itself" in refusal.stderr
    result = cli.json("run", "flow.yaml", "--skip-time")
    assert (result["status"], result["mock"]) == ("completed", True)
    assert "bad" not in cli("doctor").stdout
    async with cellmesh.open(tmp_path / ".cellmesh") as mesh:
        tests = [run for run in (await mesh.runs()).runs if run.id != real.id]
        assert [(await mesh.verify(run.id)).verdict for run in tests] == ["mocked", "mocked"]
        assert not (await mesh.get(real.id)).status.final


def test_a_run_that_outlasts_the_certificate_is_cancelled(tmp_path):
    write(tmp_path, f"nodes: {{sum: {HASH % '4000d'}}}")
    told = Cli(tmp_path)("run", "flow.yaml", "--skip-time", status=2).stderr
    assert "when the cell's certificate ends" in told and "so it is cancelled" in told
