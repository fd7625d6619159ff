"""Calls to the outside obey the proxy variables, and calls inside the mesh do not."""

import asyncio
import os
import ssl
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

import cellmesh
from cellmesh.cell.api.oidc import Attempt, RelyingParty
from cellmesh.cell.api.settings import Provider
from cellmesh.executors.effects.proxies import proxy_for
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.ports import Rejected, Transient
from tests.executors.effects.test_mcp import FAULTS, http_server
from tests.support.cells import mesh
from tests.support.effects import EVERYONE, bench
from tests.support.needs import free_port
from tests.support.scripted import says, scripted


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    """A proxy that takes every request to one port on loopback, and ends TLS under its own authority."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("api.invalid").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def copy(reader, writer, port):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data.replace(b"Host: api.invalid", b"Host: 127.0.0.1:%d" % port))

    @asynccontextmanager
    async def started(port=None):
        """Without a port it refuses everything."""
        seen = SimpleNamespace(heads=[], ca=str(tmp_path / "ca.pem"))

        async def relay(reader, writer):
            seen.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
            if port is None:
                writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
                return writer.close()
            inner, onward = await asyncio.open_connection("127.0.0.1", port)
            if head.startswith(b"CONNECT"):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                with suppress(OSError):
                    await writer.start_tls(tls)
            else:
                onward.write(head)
            return await asyncio.gather(copy(reader, onward, port), copy(inner, writer, port))

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
            seen.url = f"http://app:sesame@127.0.0.1:{server.sockets[0].getsockname()[1]}"
            monkeypatch.setenv("HTTP_PROXY", seen.url)
            monkeypatch.setenv("HTTPS_PROXY", seen.url)
            yield seen

    return started


def port_of(server):
    return int(server.url.rpartition(":")[2])


def outside(url):
    place = {"url": url, "allow": EVERYONE}
    return {
        "models": {"small": place},
        "tools": {"api": place | {"endpoints": {"pay": {}}}, "mcp": place | {"url": f"{url}/mcp"}},
        "services": {"webhooks": {"ops": place | {"secret": "whsec_a2V5"}}},
    }


async def test_models_tools_and_webhooks_go_through_the_proxy(tmp_path, proxy):
    async with (
        scripted(says("Hi"), "paid", None) as server,
        proxy(port_of(server)) as seen,
        bench(tmp_path, **outside("http://api.invalid/v1")) as cell,
    ):
        assert (await cell.perform(Effect(EffectKind.MODEL, "small"), {"messages": []}))["text"] == "Hi"
        assert await cell.tool("api.pay", {}) == "paid"
        assert (await cell.service("messaging.ops", "webhook", {}))["status"] == 200
    assert [b"Proxy-Authorization: Basic" in head for head in seen.heads] == [True] * 3


async def test_mcp_goes_through_the_proxy_and_trusts_the_authority_that_is_named(
    tmp_path, proxy, monkeypatch
):
    port = free_port()
    async with (
        http_server(port),
        proxy(port) as seen,
        bench(tmp_path, **outside("https://api.invalid")) as cell,
    ):
        with pytest.raises(Transient, match="certificate"):
            await cell.tool("mcp.report", {})
        monkeypatch.setenv("SSL_CERT_FILE", seen.ca)
        assert (await cell.tool("mcp.report", {}))["key"] == "run-1/step"


async def test_sign_in_goes_through_the_proxy(proxy):
    issuer = "https://api.invalid"
    found = dict.fromkeys(("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"), issuer)
    async with scripted(found) as server, proxy(port_of(server)) as seen:
        party = RelyingParty(Provider(issuer=issuer, client_id="mesh", ca=seen.ca), {})
        assert (await party.address(Attempt(issuer, "s", "n", "v"))).startswith(issuer)


async def test_the_client_goes_through_the_proxy(proxy):
    async def answer(request):
        return web.json_response({"access_token": "t", "expires_in": 60} if request.method == "POST" else [])

    async with RawTestServer(answer) as server, proxy(server.port) as seen:
        login = {"client_id": "shop", "client_secret": "s", "ca_file": seen.ca}
        async with cellmesh.connect("https://api.invalid", **login) as client:
            assert await client.callers() == []


@pytest.mark.parametrize("tool", ["api.pay", "mcp.pay"])
async def test_a_proxy_that_refuses_or_cannot_be_used_is_named(tmp_path, proxy, monkeypatch, tool):
    async with proxy(), bench(tmp_path, **outside("https://api.invalid")) as cell:
        with pytest.raises(Transient, match=r"cannot be reached.*407") as refused:
            await cell.tool(tool, {})
    monkeypatch.setenv("HTTPS_PROXY", "socks5://app:sesame@127.0.0.1:1")
    async with bench(tmp_path, **outside("https://api.invalid")) as cell:
        with pytest.raises(Rejected, match="HTTPS_PROXY must be like") as unusable:
            await cell.tool(tool, {})
    assert "sesame" not in f"{refused.value}{unusable.value}"


async def test_a_stdio_server_inherits_the_variables(tmp_path, proxy):
    async with proxy(), bench(tmp_path, tools={"mcp": {"command": FAULTS, "allow": EVERYONE}}) as cell:
        assert {"HTTPS_PROXY", "https_proxy", "NO_PROXY"} <= {
            *(await cell.tool("mcp.report", {}))["variables"]
        }


async def test_peers_and_loopback_are_reached_directly(tmp_path, proxy):
    async with scripted("paid") as server, proxy() as seen, mesh(tmp_path) as cells:
        await cells.add("a")
        await cells.add("b", config=outside(server.url))
        run = await cells.start("nodes: {pay: {type: tool, tool: api.pay}}")
        assert (await cells.client.wait(run)).output == {"pay": "paid"}
    assert seen.heads == []


@pytest.mark.parametrize(
    ("exceptions", "url", "direct"),
    [
        ("", "http://localhost:1", True),
        ("", "http://127.8.0.1", True),
        ("", "http://[::1]:1", True),
        ("", "http://localhost.invalid", False),
        ("a.invalid, .b.invalid", "https://x.B.invalid", True),
        ("a.invalid", "https://nota.invalid", False),
        ("a.invalid:443", "https://a.invalid", True),
        ("a.invalid:443", "http://a.invalid", False),
        ("192.0.2.0/24", "http://192.0.2.7", True),
        ("[2001:db8::1]:80", "http://[2001:db8::1]", True),
        ("*", "http://a.invalid", True),
    ],
)
def test_no_proxy_names_what_is_reached_directly(monkeypatch, exceptions, url, direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", exceptions)
    assert proxy_for(url) == (None if direct else "http://proxy.invalid:3128")
