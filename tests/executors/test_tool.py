import asyncio
import json
import sys

import pytest
from aiohttp import web

import cellmesh
from tests.support.documents import document, text_faults
from tests.support.effect_runs import finished, killed_and_resumed, written
from tests.support.effects import EVERYONE
from tests.support.replays import journalled
from tests.support.scripted import scripted


@pytest.mark.parametrize(
    "keys", [{"tool": "refund"}, {"tool": "http://localhost/refund"}, {"tool": "a.b", "command": ["sh"]}]
)
def test_a_document_can_only_name_a_tool(keys):
    assert len(text_faults(json.dumps(document({"pay": {"type": "tool", **keys}})))) == 1


PAY = {"type": "tool", "tool": "shop.refund", "input": {"amount": 9}}


def shop(server, **keys):
    return {"shop": {"url": server.url, "endpoints": {"refund": {}}, "allow": EVERYONE, **keys}}


async def test_a_run_calls_the_reference_time_server(tmp_path):
    tools = {"time": {"command": [sys.executable, "-m", "mcp_server_time"], "allow": EVERYONE}}
    node = {"type": "tool", "tool": "time.get_current_time", "input": {"timezone": "Asia/Tokyo"}}
    run = await finished(tmp_path, document({"now": node}), tools=tools)
    assert run.output["now"]["datetime"].endswith("+09:00")


async def test_a_denied_call_refuses_the_run_and_is_not_retried(tmp_path):
    async with scripted() as server:
        run = await finished(
            tmp_path, document({"pay": PAY | {"retry": {"attempts": 3}}}), tools=shop(server, allow=[])
        )
    assert (run.status, server.requests) == ("refused", [])


async def test_a_tool_that_no_cell_declares_is_waited_for_by_name(tmp_path):
    flow, config = written(tmp_path, document({"pay": PAY}), {})
    async with cellmesh.open(tmp_path / "home", config=config) as mesh:
        run = await mesh.start(flow)
        while not run.steps:
            await asyncio.sleep(0.02)
            run = await mesh.get(run.id)
    assert run.steps[0].state == "unplaced"
    assert "shop.refund" in run.steps[0].why


async def test_a_secret_that_a_tool_echoes_is_kept_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sesame-1234")
    flow = document({"a": PAY, "b": PAY | {"input": {"seen": "${{ errors.a.message }}"}}}, "a>b:error")
    async with scripted(
        {"key": "sesame-1234"}, web.Response(status=401, text="bad key sesame-1234")
    ) as server:
        run = await finished(tmp_path, flow, tools=shop(server), secrets={"shop": {"env": "SHOP_KEY"}})
    assert "returned the secret 'shop' in key" in server.requests[1].json["seen"]
    assert "bad key ***" in str(run.error)
    kept = await journalled(tmp_path / "home", run.id)
    assert b"bad key" in kept
    assert b"sesame" not in kept


async def test_a_call_in_flight_at_a_crash_goes_again_under_the_same_key(tmp_path):
    async with scripted() as server:
        flow = document({"a": PAY, "b": PAY}, "a>b")
        run = await killed_and_resumed(tmp_path, server, [1], [2], flow, tools=shop(server))
    done, lost, again = (request.headers["Idempotency-Key"] for request in server.requests)
    assert done != lost == again
    assert run.output == {"b": 2}
