import pytest
from aiohttp import web

from tests.support.runs import opened
from tests.support.scripted import scripted

HELD = """
    metadata: {name: flow, output: "${{ nodes.vote.answer }}"}
    nodes:
      vote: {type: consensus, agents: {only: {model: small, prompt: Which, on_failure: hold}}}
"""


@pytest.mark.parametrize(
    ("supplied", "answer"),
    [("red", "red"), ({"colour": 1}, {"colour": 1}), ({"text": " red ", "value": None}, "red")],
)
async def test_an_operator_supplies_the_answer_of_an_agent_that_is_held(tmp_path, supplied, answer):
    async with scripted(web.Response(status=400)) as server:
        (tmp_path / "cell.yaml").write_text(f"models: {{small: {{url: '{server.url}'}}}}")
        async with opened(tmp_path, config=tmp_path / "cell.yaml") as mesh:
            run = await mesh.start(HELD)
            await mesh.step(run, "held")
            await mesh.client.resolve(run, "supply", output=supplied)
            assert (await mesh.finish(run)).output == answer
