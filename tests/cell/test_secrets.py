"""A secret in an exception or an address reaches neither the journal, nor the log, nor the API."""

import cellmesh
from tests.support.cells import mesh
from tests.support.needs import free_port
from tests.support.runs import until

SKILLS = """
import cellmesh

@cellmesh.skill
def shout():
    token = cellmesh.context().secrets["token"]
    raise OSError(f"GET /?token={token} and postgresql://app:open-sesame@db/x")
"""
FLOW = """
nodes:
  skill: {type: skill, skill: shout, on_failure: hold}
  tool: {type: tool, tool: shop.find, on_failure: hold}
"""


async def test_a_serving_cell_shows_a_secret_nowhere(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    url = f"http://127.0.0.1:{free_port()}/${{{{ secrets.token }}}}"
    config = {
        "secrets": {"token": {"env": "TOKEN"}},
        "tools": {"shop": {"url": url, "endpoints": {"find": {}}, "allow": [{"tenants": ["*"]}]}},
    }
    async with mesh(tmp_path) as cells:
        cell = await cells.add("a", skills="skills.py", config=config, env={"TOKEN": "sesame-1234"})
        run = await cells.start(FLOW)
        await until(lambda: both_held(cells, run))
        made = await cells.client.add_caller("shop")
        login = {"client_id": made.caller.client_id, "client_secret": made.client_secret}
        async with cellmesh.connect(cell.url, **login) as shop:
            served = repr(
                [await shop.get(run), *[await shop.payloads(run, node) for node in ("skill", "tool")]]
            )
            bundle = await shop.export(run)
    assert "token=***" in served and "app:***@" in served and b"token=***" in bundle
    assert "sesame" not in served + cell.log and b"sesame" not in bundle


async def both_held(cells, run):
    return len(await cells.entries(run, "held")) == 2
