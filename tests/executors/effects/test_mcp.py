import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from mcp import Client, types
from mcp.server import Server

from cellmesh.executors.effects.mcp_numbers import Lines
from cellmesh.executors.effects.mcp_schemas import checkable
from cellmesh.executors.effects.mcp_server import listed
from cellmesh.executors.ports import Denied, Rejected, Transient, Uncertain
from tests.support import mcp_numbers
from tests.support.effects import EVERYONE, bench
from tests.support.needs import ROOT, free_port, missing, program
from tests.support.scripted import scripted

FAULTS = [sys.executable, str(ROOT / "tests/support/mcp_faults.py")]


@pytest.fixture
def cell_with(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sesame")
    secrets = {"shop": {"env": "SHOP_KEY"}}
    return lambda **server: bench(tmp_path, tools={"mcp": {"allow": EVERYONE, **server}}, secrets=secrets)


@pytest.fixture
def typescript():
    """The command of the servers that are built on the TypeScript SDK."""
    if not (ROOT / "build/mcp/node_modules").is_dir():
        missing("server-everything is not installed: run .ci/servers")
    script = ROOT / "tests/support/mcp_everything/serve.mjs"
    return [program("node", "install Node.js"), str(script), str(ROOT / "build/mcp")]


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@asynccontextmanager
async def http_server(port, *options, command=FAULTS):
    with subprocess.Popen([*command, str(port), *options]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                await asyncio.sleep(0.05)
            yield
        finally:
            process.kill()


async def test_the_reference_time_server_is_described_checked_and_called(cell_with):
    async with cell_with(command=[sys.executable, "-m", "mcp_server_time"]) as cell:
        assert "time" in (await cell.tool("mcp.convert_time", {}, "describe"))["parameters"]["required"]
        arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        assert (await cell.tool("mcp.convert_time", arguments))["target"]["datetime"].endswith(
            "T21:00:00+09:00"
        )
        with pytest.raises(Rejected, match="do not fit its schema"):
            await cell.tool("mcp.convert_time", {"time": "12:00"})
        with pytest.raises(Rejected, match="Nowhere"):
            await cell.tool("mcp.get_current_time", {"timezone": "Nowhere"})


async def test_one_process_serves_all_pages_of_tools_and_sees_only_its_own_secret(cell_with):
    async with cell_with(command=FAULTS, env={"TOKEN": "${{ secrets.shop }}"}) as cell:
        reports = await asyncio.gather(*(cell.tool("mcp.report", {}, effect_key=f"k{n}") for n in range(5)))
        with pytest.raises(Rejected, match="failed: no such order"):
            await cell.tool("mcp.fail", {})
    assert [report["key"] for report in reports] == ["k0", "k1", "k2", "k3", "k4"]
    assert reports[0]["token"] == "sesame"
    assert "SHOP_KEY" not in reports[0]["variables"]
    (pid,) = {report["pid"] for report in reports}
    assert not alive(pid)


async def test_a_changed_secret_starts_another_server_and_the_first_ends_after_its_calls(cell_with):
    async with cell_with(command=FAULTS, env={"TOKEN": "${{ secrets.shop }}"}) as cell:
        first = await cell.tool("mcp.report", {})
        hanging = asyncio.create_task(cell.tool("mcp.hang", {}))
        assert (await cell.tool("mcp.report", {}))["pid"] == first["pid"]
        cell.secrets["shop"] = "barley"
        assert (await cell.tool("mcp.report", {}))["token"] == "barley"
        assert alive(first["pid"]) and not hanging.done()
        hanging.cancel()
        while alive(first["pid"]):
            await asyncio.sleep(0.02)


async def test_a_server_that_dies_in_a_call_or_between_calls_is_restarted(cell_with):
    async with cell_with(command=FAULTS, env={"TOKEN": "${{ secrets.shop }}"}) as cell:
        with pytest.raises(Uncertain, match=r"went away.*giving up with \*\*\*"):
            await cell.tool("mcp.die", {})
        pid = (await cell.tool("mcp.report", {}))["pid"]
        os.kill(pid, signal.SIGKILL)
        while alive(pid):
            await asyncio.sleep(0.02)
        assert (await cell.tool("mcp.report", {}))["pid"] != pid


async def test_a_call_that_hangs_or_is_cancelled_leaves_the_server_to_others(cell_with):
    async with cell_with(command=FAULTS, timeout_seconds=1) as cell:
        pid = (await cell.tool("mcp.report", {}))["pid"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cell.tool("mcp.hang", {}), 0.1)
        with pytest.raises(Uncertain, match="timeout_seconds"):
            await cell.tool("mcp.hang", {})
        assert (await cell.tool("mcp.report", {}))["pid"] == pid


async def test_a_denied_server_is_not_even_started(cell_with, tmp_path):
    async with cell_with(command=["touch", str(tmp_path / "started")], allow=[]) as cell:
        with pytest.raises(Denied):
            await cell.tool("mcp.report", {})
    assert not (tmp_path / "started").exists()


async def test_a_server_that_cannot_start_says_why(cell_with, tmp_path):
    async with cell_with(command=[str(tmp_path / "absent")]) as cell:
        with pytest.raises(Rejected, match=r"cannot start.*absent"):
            await cell.tool("mcp.report", {})
    async with cell_with(command=[sys.executable, "-c", "exit('no licence')"]) as cell:
        with pytest.raises(Transient, match="no licence"):
            await cell.tool("mcp.report", {})


async def test_a_server_over_http_is_called_again_after_it_was_away(cell_with):
    port = free_port()
    headers = {"Authorization": "Bearer ${{ secrets.shop }}"}
    async with cell_with(url=f"http://127.0.0.1:{port}/mcp", headers=headers) as cell:
        with pytest.raises(Transient, match="cannot be reached"):
            await cell.tool("mcp.report", {})
        async with http_server(port):
            report = await cell.tool("mcp.report", {})
            assert (report["key"], report["authorization"]) == ("run-1/step", "Bearer sesame")
            with pytest.raises(Uncertain, match="more than 16"):
                await cell.tool("mcp.flood", {})
            with pytest.raises(Uncertain):
                await cell.tool("mcp.die", {})
        with pytest.raises(Transient, match="cannot be reached"):
            await cell.tool("mcp.report", {})
        async with http_server(port):
            assert (await cell.tool("mcp.report", {}))["pid"] != report["pid"]


@pytest.mark.parametrize(
    ("status", "kind"), [(307, Rejected), (401, Rejected), (429, Transient), (502, Transient)]
)
async def test_http_statuses_before_any_call_keep_their_meaning(cell_with, status, kind):
    answers = [web.Response(status=status, headers={"Location": "/elsewhere"}) for _ in range(3)]
    async with scripted(*answers) as server, cell_with(url=server.url + "/mcp") as cell:
        with pytest.raises(kind, match=str(status)):
            await cell.tool("mcp.report", {})
    assert {request.path for request in server.requests} == {"/mcp"}


async def test_a_session_that_the_server_forgot_is_opened_again_within_the_call(cell_with):
    port = free_port()
    async with cell_with(url=f"http://127.0.0.1:{port}/mcp") as cell:
        async with http_server(port, "sessions"):
            first = await cell.tool("mcp.report", {})
        async with http_server(port, "sessions"):
            second = await cell.tool("mcp.report", {})
    assert len({first["session"], second["session"], None}) == 3


@pytest.mark.parametrize(
    "pages",
    [{None: ("a", ""), "": ("b", None)}, {None: ("a", "2"), "2": ("b", ""), "": ("a", "2")}],
    ids=["to go on", "as an older server's end"],
)
async def test_an_empty_cursor_loses_no_tool(pages):
    async def list_tools(context, params):
        name, following = pages[params and params.cursor]
        tool = types.Tool(name=name, input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=following)

    async with Client(Server("paged", on_list_tools=list_tools), cache=None) as client:
        assert list(await listed("the server", client)) == ["a", "b"]


async def test_a_schema_without_properties_is_described_with_them(tmp_path):
    api = {"url": "http://127.0.0.1:1", "endpoints": {"ping": {}}, "allow": EVERYONE}
    async with bench(tmp_path, tools={"api": api}) as cell:
        described = await cell.tool("api.ping", {}, "describe")
    assert described["parameters"] == {"type": "object", "properties": {}}


async def test_the_reference_server_serves_every_call_after_its_restart(cell_with, typescript):
    port = free_port()
    async with cell_with(url=f"http://127.0.0.1:{port}/mcp") as cell:
        for _ in range(3):
            async with http_server(port, command=typescript):
                echoes = await asyncio.gather(
                    *(cell.tool("mcp.echo", {"message": f"{n}"}) for n in range(20))
                )
                assert echoes == [f"Echo: {n}" for n in range(20)]


@pytest.mark.parametrize(("ending", "kind"), [(400, Rejected), (500, Uncertain), ("restart", Uncertain)])
async def test_a_call_that_the_server_may_have_run_is_not_sent_again(cell_with, ending, kind):
    calls = []

    async def answer(request):
        message = await request.json() if request.method == "POST" else {}
        method, reply = message.get("method"), {"jsonrpc": "2.0", "id": message.get("id")}
        refusal = reply | {"error": {"code": -32603 if ending == 500 else -32000, "message": "bad session"}}
        if method == "tools/call":
            calls.append(message)
            if ending == "restart":  # The stream can be resumed, but the session is then unknown.
                return web.Response(text="retry: 1\nid: 1\ndata:\n\n", content_type="text/event-stream")
            return web.json_response(refusal, status=ending)
        if method in (None, "server/discover") or (calls and ending == "restart"):
            return web.json_response(refusal, status=400)
        hello = {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "serverInfo": {"name": "", "version": ""},
        }
        results = {
            "initialize": hello,
            "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
        }
        return web.json_response(reply | {"result": results.get(method, {})}, headers={"Mcp-Session-Id": "1"})

    async with scripted(*[answer] * 30) as server, cell_with(url=server.url) as cell:
        with pytest.raises(kind):
            await cell.tool("mcp.pay", {})
    assert len(calls) == 1


async def test_of_zods_schemas_the_cell_checks_what_it_can_and_the_server_the_rest(cell_with, typescript):
    good = {"point": [1, "a"], "every": "P1D", "host": "example.org", "mood": "🙂", "code": "AB"}
    async with cell_with(command=typescript) as cell:
        assert await cell.tool("mcp.echo", good) == good
        for wrong in ({"point": ["a", 1]}, {"code": "ab"}, {"host": 7}):
            with pytest.raises(Rejected, match="do not fit its schema"):
                await cell.tool("mcp.echo", good | wrong)
        with pytest.raises(Rejected, match=r"failed: .*duration"):
            await cell.tool("mcp.echo", good | {"every": "daily"})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1),
        ({"type": "string", "nullable": True}, None),
        ({"type": "string", "required": True}, "a"),
        ({"type": "string", "format": "date-time"}, "2030-01-01 12:00"),
        ({"pattern": r"^\w+\s\w+$"}, "é\u00a0é"),
        ({"not": {"pattern": "(?=a)"}}, "b"),
        ({"oneOf": [{"pattern": "^(?=a)"}, {"pattern": "^(?!a)"}]}, "b"),
        ({"patternProperties": {"^(?=a)": {}}, "additionalProperties": False}, {"a": 1}),
        ({"items": [{"type": "number"}], "additionalItems": {"type": "string"}}, [1, "a"]),
        ({"$ref": "#/definitions/a", "type": "null", "definitions": {"a": {"type": "number"}}}, 1),
        ({"$ref": "other.json"}, 1),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}),
    ],
)
def test_no_argument_is_refused_that_a_server_of_another_dialect_takes(schema, value):
    assert checkable(schema).faults(value) == []


@pytest.mark.parametrize("way", ["stdio", "json", "events", "gzip"])
async def test_a_long_number_does_not_pass_for_exact(cell_with, way):
    async def answer(request):
        if request.method != "POST" or not (text := mcp_numbers.answer(await request.text())):
            return web.Response(status=202 if request.method == "POST" else 405)
        if way == "events":
            return web.Response(text=f"data: {text}\r\n\r\n", content_type="text/event-stream")
        response = web.json_response(text=text)
        if way == "gzip":
            response.enable_compression(web.ContentCoding.gzip)
        return response

    async with scripted(*[answer] * 9) as server:
        where = {"command": [sys.executable, mcp_numbers.__file__]} if way == "stdio" else {"url": server.url}
        async with cell_with(**where) as cell:
            quoted = await cell.tool("mcp.quote", {})
    numbers = [-1.0000000000000002, 19.99, 12345678901234567890123, 100.00000000000001]
    assert quoted == {"text": 'é" 1.000000000000000001', "numbers": numbers}


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_number_is_respelt_wherever_its_chunks_end_and_the_id_of_an_event_is_not(size):
    text = b"id: 1.000000000000000001\ndata: [1e9999999999999999, %b]\r\r%b"
    lines, sent = Lines(), text % ((b"1.000000000000000001",) * 2)
    read = b"".join(lines.feed(sent[at : at + size]) for at in range(0, len(sent), size))
    assert read + lines.feed(b"", final=True) == text % ((b"1.0000000000000002",) * 2)
