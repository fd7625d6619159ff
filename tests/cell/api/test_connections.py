"""The HTTP client under TLS, with a token that runs out, and on a connection that is cut."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
import trustme
from aiohttp import web

import cellmesh
from cellmesh.cell import api
from cellmesh.cell.api.settings import ApiSettings
from cellmesh.cell.config import configure
from cellmesh.cell.runtime.listening import server_tls
from cellmesh.journal.store.contract import StoreError
from tests.support.api import LINK, QUICK, served


@asynccontextmanager
async def second_port(site, tls=None):
    app = web.Application()
    api.mount(app, site.storage, site.cell, ApiSettings())
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}", runner.server
    finally:
        await runner.cleanup()


async def test_a_cell_under_tls_is_trusted_only_by_its_own_authority_and_takes_up_a_renewal(tmp_path):
    ours, files = trustme.CA(), {name: str(tmp_path / name) for name in ("cert", "key", "ca")}
    issued = ours.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(files["cert"])
    issued.private_key_pem.write_to_path(files["key"])
    ours.cert_pem.write_to_path(files["ca"])
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    async with served(tmp_path) as site, second_port(site, server_tls(configure(tls=files))) as (url, _):
        credentials = await site.credentials("shop")
        async with cellmesh.connect(url, ca_file=files["ca"], **credentials) as mesh:
            assert (await mesh.wait((await mesh.start(QUICK, {"n": 1})).id)).output == {"n": 1}
        for authority in (None, tmp_path / "other"):
            async with cellmesh.connect(url, ca_file=authority, **credentials) as mesh:
                with pytest.raises(StoreError, match="is not trusted"):
                    await mesh.runs()
        with pytest.raises(cellmesh.Invalid, match="as certificates"):
            cellmesh.connect(url, ca_file=tmp_path / "absent", **credentials)

        async def is_served_under(authority):
            authority.cert_pem.write_to_path(tmp_path / "trusted")
            async with cellmesh.connect(url, ca_file=tmp_path / "trusted", **credentials) as mesh:
                return len((await mesh.runs()).runs) == 1

        renewed = (later := trustme.CA()).issue_cert("127.0.0.1")
        renewed.cert_chain_pems[0].write_to_path(files["cert"])
        assert await is_served_under(ours)
        renewed.private_key_pem.write_to_path(files["key"])
        assert await is_served_under(later)


async def test_a_token_that_has_run_out_is_refused_and_the_client_gets_another(tmp_path, later):
    async with served(tmp_path, token_seconds=600) as site:
        headers, mesh = await site.bearer("curl"), await site.client("shop")
        await mesh.runs()
        assert (await site.http.get("/v1/runs", headers=headers)).status == 200
        later(seconds=600)
        assert (await site.http.get("/v1/runs", headers=headers)).status == 401
        assert not (await mesh.runs()).runs


async def test_a_stream_that_is_cut_goes_on_and_gives_each_entry_once(tmp_path):
    async with (
        served(tmp_path) as site,
        second_port(site) as (url, server),
        cellmesh.connect(url, **await site.credentials("shop")) as mesh,
        asyncio.timeout(60),
    ):
        run, seen = await mesh.start(LINK), []
        async with aclosing(mesh.follow(run.id)) as events:
            async for event in events:
                seen.append(event)
                if event.entry is not None and event.entry.kind == "waiting":
                    for connection in server.connections:
                        connection.transport.abort()
                    await site.local().signal(run.id, "go")
        assert [event.entry for event in seen[:-1]] == [entry async for entry in mesh.journal(run.id)]
        assert seen[-1].run.status == "completed"


async def test_cancelling_shows_no_result_to_a_caller_that_may_not_read(tmp_path):
    async with served(tmp_path) as site:
        run = await site.local().wait((await site.local().start(QUICK, {"pay": 90})).id)
        blind, reader = await site.client("blind", scopes=["drive"]), await site.client("reader")
        assert (await reader.cancel(run.id)).output == {"pay": 90}
        answer = await blind.cancel(run.id)
        assert (answer.status, answer.output) == ("completed", None)
