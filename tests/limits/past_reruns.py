"""The limits on reruns and migrations."""

import pytest

import cellmesh
from cellmesh.cell.client import requests
from cellmesh.coordinator.core.migration import report
from cellmesh.coordinator.runs import rerun_index
from tests.limits.stated import stated
from tests.support.runs import opened, write

FLOW = "nodes: {go: {type: parallel}}"


@stated("People who rerun a run and its reruns", requests.MAX_RERUN_BY)
async def test_rerun_by(most, tmp_path):
    async with opened(tmp_path, []) as bench:
        run = await bench.client.wait(await bench.start(FLOW))
        for number in range(most):
            run = await bench.client.wait((await bench.client.rerun(run.id, initiator=str(number))).id)
        with pytest.raises(cellmesh.ClientError, match="which is the limit"):
            await bench.client.rerun(run.id, initiator="one more")


@stated("Reruns that the view of a run lists", rerun_index.MAX_LISTED)
async def test_reruns_listed(most, tmp_path):
    async with opened(tmp_path, []) as bench:
        run = await bench.client.wait(await bench.start(FLOW))
        made = [(await bench.client.rerun(run.id, again=True)).id for _ in range(most + 1)]
        assert (await bench.client.get(run.id)).reruns == tuple(sorted(made)[:most])


@stated("Changes or refusals that a migration lists", report.MAX_LISTED)
async def test_migration_changes(most, tmp_path):
    def text(added):
        more = "".join(f", n{number}: {{type: parallel}}" for number in range(added))
        return f"nodes: {{wait: {{type: inbox, link: true}}{more}}}"

    async with opened(tmp_path, []) as bench:
        run = await bench.start(text(0))
        changes = (await bench.client.migrate(run, write(tmp_path, text(most)))).changes
        assert changes[most:] == ("and 1 more",)
