"""Saving, choosing and removing remotes, and the handshake."""

import ssl

import pytest
import trustme
from aiohttp import web

import cellmesh
from cellmesh.cell.client import remotes as wire
from cellmesh.cell.remotes.gateway import Gateway
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.remotes import partners
from cellmesh.cell.service.remotes import records as remote_records
from cellmesh.coordinator.runs.remote_links import Refusal
from tests.support.remotes import NEVER, admit, away, join, lending, pair, parent, side


@pytest.fixture
async def meshes(tmp_path):
    async with pair(tmp_path) as meshes:
        yield meshes


async def notice_secret(near):
    kept = await remote_records.at(near.storage, remote_records.inlet("default", "far"))
    return kept.notice_secret


async def error_of(near, flow):
    return (await near.finish(await near.begin(flow))).error


async def test_a_handshake_trades_addresses_for_terms_and_shows_no_secret(meshes, tmp_path):
    near, far = meshes
    saved = await join(near, far.url, presence_url=f"{near.url}/back", form_url=f"{near.url}/forms")
    partner = saved.remote.partner
    assert (partner.mesh, partner.tenant) == (far.storage.trust.mesh, "default")
    assert (partner.identity_scheme, partner.proofs) == ("account", ("asserted",))
    assert (await far.client.callers())[0].presence_return == f"{near.url}/back"
    url, secret = await partners.listener(far.storage, "default", "near")
    assert url.startswith(f"{near.url}/notices/") and secret == await notice_secret(near)
    shown = repr([saved, await near.client.remotes()])
    assert secret not in shown and (tmp_path / "secret").read_text() not in shown
    await far.client.rotate_secret("near")
    assert await partners.listener(far.storage, "default", "near") is None


async def test_a_failed_or_partial_handshake_warns_keeps_the_save_and_records_nothing(meshes):
    near, far = meshes
    terms = {"oldest_wire": 1, "wire": 1, "mesh": "m", "tenant": "t", "identity_scheme": "none", "proofs": []}
    secret = "whsec_" + "A" * 43 + "="
    answers = {
        "503": web.Response(status=503),
        "302": web.Response(status=302, headers={"Location": "/elsewhere"}),
        "notice_secret": web.json_response({"partner": terms}),
        "none in common": web.json_response(
            {"partner": terms | {"oldest_wire": 7, "wire": 9}, "notice_secret": secret}
        ),
    }
    before = (await near.client.remotes())[0].partner, await notice_secret(near)
    for timeout, (word, answer) in enumerate(answers.items(), 31):

        async def fault(request, handler, answer=answer):
            return answer if request.path == "/v1/handshake" else await handler(request)

        far.fault = fault
        assert word in (await near.client.save_remote("far", timeout=timeout)).warning
        (remote,) = await near.client.remotes()
        assert (remote.timeout, remote.partner, await notice_secret(near)) == (timeout, *before)
    assert "/elsewhere" not in dict(far.seen)


async def test_the_receiver_checks_versions_and_announced_addresses(meshes, tmp_path):
    _, far = meshes
    before = await partners.listener(far.storage, "default", "near")
    secret = (tmp_path / "secret").read_text()
    plain = {
        field: {field: "http://partner.invalid/x"} for field in ("notice_url", "presence_url", "form_url")
    }
    async with cellmesh.connect(far.url, client_id="near", client_secret=secret) as caller:
        for field, given in {"wire": {"oldest_wire": 2, "wire": 3}, **plain}.items():
            with pytest.raises(cellmesh.Invalid) as refusal:
                await caller.call(wire.Handshake(**{"oldest_wire": 1, "wire": 1} | given))
            assert refusal.value.field == field
    assert await partners.listener(far.storage, "default", "near") == before


async def test_the_notice_secret_is_dropped_with_the_address_or_the_credentials(meshes):
    near, far = meshes
    for change in ({"url": f"{far.url}/v2"}, {"client_id": "another"}, {"secret": "another"}):
        far.fault = None
        await join(near, far.url)
        assert await notice_secret(near)
        far.fault = away
        assert (await near.client.save_remote("far", **change)).remote.partner is None
        assert await notice_secret(near) is None


async def test_bad_settings_name_their_field_and_save_nothing(meshes):
    near, far = meshes
    urls = (
        "http://partner.invalid",
        "ftp://127.0.0.1",
        "https://a:b@127.0.0.1",
        "https://",
        "https://[",
        "x",
    )
    cases = [("url", url) for url in urls] + [("clearance", "top"), ("timeout", 0), ("secret", "${{ x }}")]
    for field, value in [*cases, ("client_id", None), ("name", "default"), ("name", "a/b")]:
        # Disabled, so that an address which slipped through would still not be called.
        given = {"name": "new", "url": far.url, "client_id": "near", "secret": "partner", "disabled": True}
        with pytest.raises(cellmesh.Invalid) as refusal:
            await near.client.save_remote(**given | {field: value})
        assert refusal.value.field == field
    assert [each.name for each in await near.client.remotes()] == ["far"]


async def test_plain_http_needs_the_config_of_the_cell_that_calls(meshes):
    near, _ = meshes
    lenient = Gateway(near.storage, RemoteSettings(plain_hosts=("partner.invalid",)), {})
    saved = await LocalClient(near.storage, gateway=lenient).save_remote(
        "far", url="http://partner.invalid", secret="absent", disabled=True
    )
    with pytest.raises(Refusal, match="must be https"):
        await near.cell.gateway.handshake("default", saved.remote)


async def test_no_config_lets_a_browser_return_over_plain_http(tmp_path):
    plain, lenient = "http://partner.invalid/back", {"plain_hosts": ["partner.invalid"]}
    async with pair(tmp_path, lenient, **lenient) as (near, far):
        assert (await join(near, far.url, form_url=plain)).warning is None
        with pytest.raises(cellmesh.Invalid, match="presence_url must be an https"):
            await join(near, far.url, presence_url=plain)
        secret = (tmp_path / "secret").read_text()
        async with cellmesh.connect(far.url, client_id="near", client_secret=secret) as caller:
            with pytest.raises(cellmesh.Invalid, match="presence_url must be an https"):
                await caller.call(wire.Handshake(oldest_wire=1, wire=1, presence_url=plain))
        assert (await far.client.callers())[0].presence_return is None


async def test_calls_and_notices_go_under_tls_that_the_config_trusts(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    async with side(tmp_path / "far", {"remotes": {"ca": "../ca.pem"}}, tls) as far:
        secret = await admit(far, tmp_path)
        async with side(tmp_path / "wary", lending(secret)) as wary:
            assert "is not trusted" in (await join(wary, far.url)).warning
        async with side(tmp_path / "near", lending(secret, ca="../ca.pem", poll_seconds=NEVER), tls) as near:
            assert "is not trusted" in (await join(near, far.url)).warning
            authority.cert_pem.write_to_path(tmp_path / "ca.pem")
            await join(near, far.url)
            run = await near.begin(parent())
            await far.answer(await near.attached(run), "parcel")
            assert (await near.finish(run)).output == "parcel"


async def test_a_tenant_can_use_only_the_secrets_that_the_config_lends_it(meshes):
    near, far = meshes
    far.seen.clear()
    stranger = LocalClient(near.storage, near.cell, "other")
    saved = await stranger.save_remote("far", url=far.url, client_id="near", secret="partner")
    assert "no secret 'partner' for the tenant 'other'" in saved.warning and far.seen == []


async def test_the_default_is_the_marked_one_or_the_only_one_even_if_disabled(meshes):
    near, far = meshes
    flow = parent("quick", remote="default")
    assert await error_of(near, flow) is None
    await join(near, far.url, "second")
    assert "none of the remotes far, second is the default" in await error_of(near, flow)
    for name in ("far", "second"):
        await near.client.save_remote(name, default=True)
    assert [each.default for each in await near.client.remotes()] == [False, True]
    assert await error_of(near, flow) is None
    await near.client.save_remote("second", disabled=True)
    assert "the remote 'second' is disabled" in await error_of(near, flow)


async def test_a_remote_that_is_named_or_waited_for_cannot_be_removed(meshes):
    near, far = meshes
    for remote in ("far", "default"):
        await near.client.publish(parent(remote=remote))
        with pytest.raises(cellmesh.Conflict, match="the workflow 'order' names it"):
            await near.client.remove_remote("far")
    run = await near.begin("order")
    child = await near.attached(run)
    await near.client.publish(parent(remote="another"))
    with pytest.raises(cellmesh.Conflict, match="a run waits"):
        await near.client.remove_remote("far")
    await far.answer(child)
    await near.finish(run)
    await near.client.remove_remote("far")
    assert await near.client.remotes() == []
