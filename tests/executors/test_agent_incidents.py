import pytest
from aiohttp import web

from cellmesh import Invalid
from tests.support.runs import opened
from tests.support.scripted import scripted

SCHEMA = "{type: object, required: [queue], properties: {queue: {enum: [billing]}}}"
AGENT = f"model: small, prompt: Which, on_failure: hold, output_schema: {SCHEMA}"
GOOD, BAD = {"queue": "billing"}, {"queue": "biling"}


@pytest.mark.parametrize("supplied", [GOOD, {"value": GOOD}, {"text": "by hand", "value": GOOD}])
@pytest.mark.parametrize(
    ("node", "field"),
    [(f"type: agent, {AGENT}", "value"), (f"type: consensus, agents: {{only: {{{AGENT}}}}}", "answer")],
    ids=["agent", "consensus"],
)
async def test_a_supplied_answer_must_fit_the_output_schema(tmp_path, node, field, supplied):
    document = f"""
    metadata: {{name: flow, output: "${{{{ nodes.sort.{field} }}}}"}}
    nodes:
      sort: {{{node}}}
    """
    async with scripted(web.Response(status=400)) as server:
        (tmp_path / "cell.yaml").write_text(f"models: {{small: {{url: '{server.url}'}}}}")
        async with opened(tmp_path, config=tmp_path / "cell.yaml") as mesh:
            run = await mesh.start(document)
            await mesh.step(run, "held")
            for wrong in (BAD, {"value": BAD}, {"text": "billing", "value": None}, "billing"):
                with pytest.raises(Invalid, match=r"still held: .*`output_schema`"):
                    await mesh.client.resolve(run, "supply", output=wrong)
            await mesh.client.resolve(run, "supply", output=supplied)
            assert (await mesh.finish(run)).output == GOOD
