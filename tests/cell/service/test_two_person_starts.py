import pytest

import cellmesh
from tests.support.runs import opened, write

TWO = "nodes: {ask: {type: human_approval, approvers: [ann, role:finance], two_person: true}}"


async def test_a_name_that_the_mesh_does_not_know_is_refused(tmp_path):
    async with opened(tmp_path, []) as bench:
        for name in "Ann", "anne":
            with pytest.raises(cellmesh.Invalid, match="did you mean 'ann'"):
                await bench.start(TWO, initiator=name)
        await bench.client.save_person("clerk")
        assert (await bench.client.get(await bench.start(TWO, initiator="clerk"))).initiator == "clerk"


async def test_a_start_or_rerun_must_say_who_is_behind_it(tmp_path):
    async with opened(tmp_path, []) as bench:
        with pytest.raises(cellmesh.Invalid, match=r"name the person.*Cellmesh-Person"):
            await bench.start(TWO)
        await bench.client.cancel(run := await bench.start(TWO, anonymous=True))
        await bench.finish(run)
        with pytest.raises(cellmesh.Invalid, match="name the person"):
            await bench.client.rerun(run)


async def test_a_child_without_an_initiator_does_not_insist_on_one(tmp_path):
    write(tmp_path, TWO, "child")
    text = "nodes: {call: {type: subgraph, workflow: child.yaml, initiator: none}}"
    async with opened(tmp_path, []) as bench:
        assert (await bench.client.get(await bench.start(text))).initiator is None
        with pytest.raises(cellmesh.Invalid, match="name the person"):
            await bench.start(text.replace(", initiator: none", ""))
