"""Signing in and the presence round trip, in Chromium and against a real OpenID provider."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect
from yarl import URL

import cellmesh
from cellmesh import Proof
from cellmesh.cell.api.settings import Provider, SignIn
from tests.support import oidc
from tests.support.api import served
from tests.support.browser import chromium, sign_in
from tests.support.needs import free_port
from tests.support.people import approval, asked

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def landing(request):
    """A caller's return address, which sends the browser on to another origin, as many do."""
    if request.host.startswith("localhost"):
        raise web.HTTPFound(request.url.with_host("127.0.0.1"))
    return web.Response(text="<h1>Back at the shop</h1>", content_type="text/html")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def world(tmp_path_factory):
    """`default` is matched by `sub`, `acme` by a claim of userinfo, and `plain` has no provider."""
    port, app = free_port(), web.Application()
    app.router.add_get("/back", landing)
    providers = {
        "default": Provider(issuer=oidc.issuer(port), **oidc.CLIENT),
        "acme": Provider(issuer=oidc.issuer(port), **oidc.CLIENT, claim="email", scopes=("email",)),
    }
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        site = await enter(served(tmp_path_factory.mktemp("mesh"), sign_in=SignIn(providers=providers)))
        await enter(oidc.provider(port, site.url))
        back = f"http://localhost:{(await enter(TestServer(app))).port}/back"
        yield SimpleNamespace(site=site, back=back, browser=await enter(chromium()))


async def log_in(page, name):
    await page.get_by_label("Login").fill(name)
    await page.get_by_role("button", name="Go").click()


async def allow(page, client):
    await page.get_by_role("button", name="Allow").click()
    await expect(page.get_by_role("heading")).to_have_text("Back at the shop")
    query = URL(page.url).query
    assert query["state"] == "cart 7&8"
    return client.acting_for(Proof.presence((await client.redeem_presence(query["code"])).key))


async def test_two_people_sign_in_consent_and_approve_and_one_withdraws(world):
    site, acting = world.site, []
    shop = await site.client("shop", proofs=["presence"], presence_return=world.back)
    for name in ("treasurer", "controller"):
        await site.local().save_person(name, roles=["finance"])
        page = await world.browser.page()
        await page.goto(f"{site.url}/presence?client_id=shop&state=cart+7%268")
        await log_in(page, name)
        await expect(page.get_by_role("heading")).to_have_text("Let shop act for you?")
        acting.append(await allow(page, shop))
    run = (await shop.start(approval(two_person=True), anonymous=True)).id
    for person in acting:
        await asked(person)
        await person.approve(run)
    assert (await shop.wait(run)).status == "completed"

    await page.goto(f"{site.url}/account")
    await page.get_by_role("button", name="Withdraw shop").click()
    await expect(page.get_by_text("No program has your consent")).to_be_visible()
    with pytest.raises(cellmesh.ProofExpired):
        await acting[1].me()
    assert (await acting[0].me()).person == "treasurer"
    assert await page.evaluate("document.cookie") == ""
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading")).to_have_text("You are signed out")


async def test_only_an_exact_verified_unblocked_name_gets_in(world):
    site, acme = world.site, world.site.local("acme")
    for name in ("clerk", "unverified", "blocked"):
        await acme.save_person(f"{name}@example.org", blocked=name == "blocked")
    page = await world.browser.page()
    refused = {"Clerk": "unknown or blocked", "blocked": "unknown or blocked", "unverified": "not verified"}
    for name, said in (refused | {"": "access_denied", "clerk": "clerk@example.org"}).items():
        await page.context.clear_cookies()
        await page.goto(f"{site.url}/signin?next=/account")
        await page.get_by_role("link", name="Sign in to acme").click()
        await log_in(page, name)
        await expect(page.get_by_role("main")).to_contain_text(said)
        assert (await page.request.get(f"{site.url}/v1/me")).status == (200 if name == "clerk" else 401)


async def test_the_providers_answer_counts_once_and_only_in_the_browser_that_asked(world):
    site, page, other = world.site, await world.browser.page(), await world.browser.page()
    await site.local().save_person("auditor")
    for each in (page, other):
        await each.goto(f"{site.url}/signin?tenant=default")
    async with page.expect_request(lambda request: "/signin/callback" in request.url) as callback:
        await log_in(page, "auditor")
    await page.wait_for_url(lambda address: address.startswith(site.url) and "/signin" not in address)
    answer = URL((await callback.value).url)
    for who, address, said in (
        (other, answer, "not begun in this browser"),
        (page, answer, "invalid_grant"),
        (page, answer.update_query(iss="http://localhost:9"), "another provider"),
    ):
        await who.goto(str(address))
        await expect(who.get_by_role("alert")).to_contain_text(said)


async def test_a_link_signs_in_and_a_name_stays_text(world):
    site, name = world.site, "<img src=x> \"&' {0}"
    shop = await site.client("shop", tenant="plain", proofs=["presence"], presence_return=world.back)
    page = await world.browser.page()
    await sign_in(page, site.url, site.local("plain"), name, roles=["<b>finance</b>"])
    await page.goto(f"{site.url}/account")
    await expect(page.get_by_role("definition")).to_contain_text([name, "<b>finance</b>"])

    await page.context.clear_cookies()
    await page.goto(f"{site.url}/presence?client_id=shop@plain&state=cart+7%268")
    await page.get_by_label("Sign-in link").fill(
        site.url + (await site.local("plain").sign_in_link(name)).path
    )
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("main")).to_contain_text(f"asks to act as {name}")
    assert (await (await allow(page, shop)).me()).person == name
