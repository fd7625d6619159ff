"""The limits on reruns."""

import pytest

import cellmesh
from cellmesh.cell.client import requests
from cellmesh.coordinator.runs import rerun_index
from tests.limits.stated import stated
from tests.support.runs import opened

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
