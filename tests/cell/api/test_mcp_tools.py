"""The official MCP client against a cell."""

from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

import cellmesh
from tests.support.api import QUICK, document, served
from tests.support.effects import EVERYONE, bench

INPUTS = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
ABOUT = {"mcp": True, "description": "Halve a number", "inputs": INPUTS, "output": "${{ 10 / input.n }}"}
DIVIDE = document("divide", metadata=ABOUT, go={"type": "parallel"})
SLOW = document("slow", metadata={"mcp": True, "output": "done"}, ask={"type": "inbox", "link": True})


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path, mcp_wait_seconds=0.1) as site:
        for each in (DIVIDE, SLOW, QUICK):
            await site.local().publish(each)
        yield site


@asynccontextmanager
async def connected(site, name, mode="auto", **options):
    url, credentials = f"{site.url}/mcp", await site.credentials(name, **options)
    auth = ClientCredentialsAuth(url, issuer=site.url, scopes=["read", "drive"], **credentials)
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


async def ended(client, tool, arguments, **options):
    result = await client.call_tool(tool, arguments, **options)
    while "next" in (result.structured_content or {}):
        result = await client.call_tool("cellmesh_wait", {"run": result.structured_content["run"]})
    return result


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_the_official_client_signs_in_and_lists_and_calls_what_opts_in(site, mode, version):
    async with connected(site, "desk", mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert (client.protocol_version, [*tools]) == (
            version,
            ["divide", "slow", "cellmesh_wait", "cellmesh_cancel"],
        )
        assert (tools["divide"].description, tools["divide"].input_schema) == ("Halve a number", INPUTS)
        result = await ended(client, "divide", {"n": 5})
        assert (result.is_error, result.structured_content["output"]) == (False, 2)
        assert (await site.local().get(result.structured_content["run"])).caller == "desk"
        for arguments, words in (({"n": "five"}, "integer"), ({"n": 0}, "zero")):
            result = await ended(client, "divide", arguments)
            assert result.is_error and words in result.content[0].text
        with pytest.raises(MCPError, match="no tool 'quick'"):
            await client.call_tool("quick", {})


async def test_a_long_run_gives_a_handle_that_only_its_caller_can_wait_on_or_cancel(site):
    async with (
        connected(site, "desk") as client,
        connected(site, "other") as other,
        connected(site, "far", tenant="far") as far,
    ):
        first, second = [await client.call_tool("slow", {}) for _ in range(2)]
        handle, mesh = {"run": first.structured_content["run"]}, site.local()
        assert not first.is_error and "cellmesh_wait" in first.structured_content["next"]
        assert (await far.list_tools()).tools == []
        meshs_own = {"run": (await mesh.start("slow")).id}
        for who, run in (
            (other, handle),
            (far, handle),
            (client, meshs_own),
            (client, {"run": "../x"}),
            (client, {}),
        ):
            assert (await who.call_tool("cellmesh_cancel", run)).is_error
        waiting = await client.call_tool("cellmesh_wait", handle)
        assert (await mesh.get(handle["run"])).steps[0].handle not in waiting.content[0].text
        await mesh.signal(handle["run"])
        assert (await ended(client, "cellmesh_wait", handle)).structured_content["output"] == "done"
        cancelled = await ended(client, "cellmesh_cancel", {"run": second.structured_content["run"]})
        assert cancelled.structured_content["status"] == "cancelled"


async def test_a_tool_node_that_is_tried_again_starts_one_run(site, tmp_path):
    tools = {"mesh": {"url": f"{site.url}/mcp", "headers": await site.bearer("desk"), "allow": EVERYONE}}
    async with bench(tmp_path, tools=tools) as cell:
        first, again = [await cell.tool("mesh.slow", {}, attempt=attempt) for attempt in (1, 2)]
    assert first["run"] == again["run"]


async def test_a_request_needs_a_token_its_scopes_and_a_sound_body(site):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "slow"}}
    good = await site.bearer("desk")
    stranger = await site.http.post("/mcp", json=call)
    assert (stranger.status, "resource_metadata=" in stranger.headers["WWW-Authenticate"]) == (401, True)
    for scope in ("read", "drive"):
        assert (
            await site.http.post("/mcp", json=call, headers=await site.bearer(scope, scopes=[scope]))
        ).status == 403
    assert (
        await site.http.post("/mcp", json=call, headers=good | {"Origin": "http://localhost:1"})
    ).status == 403
    for body, headers, code in (
        ({"data": "{"}, {}, -32700),
        ({"json": [call]}, {}, -32600),
        ({"json": call | {"method": "prompts/list"}}, {}, -32601),
        ({"json": call | {"params": {"name": "slow", "arguments": 7}}}, {}, -32602),
        ({"json": call}, {"MCP-Protocol-Version": "1999"}, -32022),
        ({"json": call}, {"MCP-Protocol-Version": "2026-07-28"}, -32020),
    ):
        assert (await (await site.http.post("/mcp", **body, headers=good | headers)).json())["error"][
            "code"
        ] == code
    assert ((await site.local().runs()).runs, (await site.http.get("/mcp")).status) == ([], 405)


async def test_a_refused_number_is_answered_under_the_id_of_its_call(site):
    params = '{"name": "slow", "arguments": {"amount": 12345678901234567.89}}'
    body = f'{{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {params}}}'
    response = await site.http.post("/mcp", data=body, headers=await site.bearer("desk"))
    answer = await response.json()
    assert (response.status, answer["id"]) == (200, 7)
    assert "more digits" in answer["error"]["message"]


async def test_a_malformed_traceparent_is_ignored(site):
    async with connected(site, "desk") as client:
        meta = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01\n"}
        assert not (await ended(client, "divide", {"n": 5}, meta=meta)).is_error


async def test_a_two_person_tool_asks_for_the_header_and_not_for_an_argument(site):
    ask = {"type": "human_approval", "approvers": ["ann", "bob"], "two_person": True}
    await site.local().publish(document("pay", metadata={"mcp": True}, ask=ask))
    async with connected(site, "desk") as client:
        result = await client.call_tool("pay", {})
    text = result.content[0].text
    assert result.is_error and "Cellmesh-Person" in text and "anonymous" not in text


@pytest.mark.parametrize(
    "metadata", [{"name": "two words"}, {"name": "cellmesh_wait"}, {"inputs": {"type": "array"}}]
)
async def test_a_workflow_that_cannot_be_a_tool_is_refused(site, metadata):
    with pytest.raises((cellmesh.DocumentError, cellmesh.Invalid), match="MCP tool"):
        await site.local().publish(document(metadata={"mcp": True, **metadata}, go={"type": "parallel"}))
