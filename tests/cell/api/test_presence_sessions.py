"""A person who is signed in at the mesh: their link, their cookie, and what the API lets them do."""

import asyncio
import re
import time

import pytest
from joserfc import jwk, jwt

import cellmesh
from cellmesh.cell.api.oidc import ProviderError, checked_claims
from cellmesh.cell.api.settings import Provider, SignIn
from cellmesh.cell.client.operations import OPERATIONS
from cellmesh.cell.config import ConfigError, configure
from cellmesh.cell.service.steps import approvals
from cellmesh.coordinator.runs import approvers as asking
from tests.support.api import LINK, QUICK, served
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.needs import free_port
from tests.support.people import approval, asked, signed_in
from tests.support.runs import until


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


@pytest.fixture
async def clerk(site):
    async with signed_in(site.url, site.local(), "clerk", roles=["finance"]) as visit:
        yield visit


async def use(site, link, **options):
    return await site.http.post("/signin/link", data={"code": link}, allow_redirects=False, **options)


async def test_the_commands_link_survives_a_preview_and_works_once(site, tmp_path):
    await site.local().save_person("clerk")
    words = "admin", "people", "link", "clerk", "--at", site.url, "--home", str(site.home.path)
    link = (await asyncio.to_thread(Cli(tmp_path).json, *words))["link"]
    assert (await site.http.get(link)).status == 200
    assert (await use(site, link, headers={"Sec-Fetch-Site": "cross-site"})).status == 403
    answers = await asyncio.gather(*(use(site, link) for _ in range(3)))
    assert sorted(answer.status for answer in answers) == [303, 404, 404]
    [cookie] = [cookie for answer in answers for cookie in answer.cookies.values()]
    assert (cookie["httponly"], cookie["samesite"], cookie["secure"]) == (True, "Lax", "")


async def test_the_commands_link_leads_to_where_the_mesh_serves(tmp_path):
    async with mesh(tmp_path) as cells:
        cell = await cells.add("east", skills=None)
        await cells.client.save_person("clerk")
        words = "admin", "people", "link", "clerk", "--home", str(cells.home.path)
        link = (await asyncio.to_thread(Cli(tmp_path).json, *words))["link"]
        assert link.startswith(f"{cell.url}/signin/link?")


async def test_no_page_gives_a_person_commands_or_headers(site, clerk):
    link = (await site.local().sign_in_link("clerk")).path
    pages = [await site.http.get("/signin"), await clerk.submit("/signout", csrf="old")]
    await site.local().save_person("clerk", blocked=True)
    for page in (*pages, await site.http.get(link)):
        assert not re.search("cellmesh admin|CSRF", await page.text())


async def test_behind_https_the_cookie_is_secure_and_a_provider_rules_out_links(tmp_path):
    away = Provider(issuer=f"http://127.0.0.1:{free_port()}", client_id="mesh")
    async with served(tmp_path, sign_in=SignIn(url="https://mesh.example", providers={"acme": away})) as site:
        links = []
        for admin in (site.local(), site.local("acme")):
            await admin.save_person("clerk")
            links.append((await admin.sign_in_link("clerk")).path)
        [cookie] = (await use(site, links[0])).cookies.values()
        assert cookie.key.startswith("__Host-") and cookie["secure"]
        assert (await use(site, links[1])).status == 403
        page = await site.http.get("/signin")
        assert page.status == 502 and "does not answer" in await page.text()


async def test_nobody_unknown_or_blocked_gets_a_link(site):
    await site.local().save_person("gone", blocked=True)
    for name, error in (("nobody", cellmesh.NotFound), ("gone", cellmesh.Unproven)):
        with pytest.raises(error):
            await site.local().sign_in_link(name)


async def test_next_stays_on_this_mesh(clerk):
    for target in ("//shop.example", "/\\shop.example", "/\t/shop.example", "https://shop.example", "/a\n"):
        assert (await clerk.http.get("/signin", params={"next": target}, allow_redirects=False)).status == 400
    answer = await clerk.http.get("/signin", params={"next": "/?a=1#/runs"}, allow_redirects=False)
    assert answer.headers["Location"] == "/?a=1#/runs"


async def test_a_session_ends_by_signing_out_and_by_time(site, clerk, later):
    copy = {"Cookie": "; ".join(f"{each.key}={each.value}" for each in clerk.http.cookie_jar)}
    assert (await clerk.submit("/signout", csrf="0")).status == 403
    assert (await site.http.get("/v1/me", headers=copy)).status == 200
    assert "You are signed out" in await (await clerk.submit("/signout")).text()
    assert (await site.http.get("/v1/me", headers=copy)).status == 401
    async with signed_in(site.url, site.local(), "clerk") as again:
        later(hours=12)
        assert (await again.call("GET", "/v1/me"))[0] == 401


async def test_a_cookie_alone_changes_nothing(site, clerk):
    await site.local().save_person("clerk", scopes=["read", "drive"])
    await site.local().publish(QUICK)
    good = {"Cellmesh-CSRF": clerk.csrf}
    foreign = [{"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:9"}, {"Origin": "null"}]
    posing = {"Cellmesh-Person": "asserted clerk"}
    for headers in ({}, {"Cellmesh-CSRF": "é"}, *(good | each for each in (*foreign, posing))):
        assert (await clerk.http.post("/v1/runs", json={"workflow": "quick"}, headers=headers)).status == 403
    assert (await site.local().runs()).runs == []
    status, run = await clerk.call("POST", "/v1/runs", workflow="quick")
    assert (status, run["initiator"]) == (200, "clerk")
    assert (await (await site.client("shop")).runs()).runs == []


async def test_without_scopes_a_person_reaches_no_run_of_another(site, clerk):
    run = (await site.local().start(approval(approvers=["treasurer"]), initiator="treasurer")).id
    for operation in OPERATIONS.values():
        path = operation.path.format_map(dict.fromkeys(operation.in_path, run) | {"file": "0" * 32})
        fields = {"vote": {"vote": "approved"}, "transcript": {"node": "a"}}.get(operation.name, {})
        status, body = await clerk.call(operation.method, path, **fields)
        assert status == (403 if not operation.personal else 404 if run in path else 200), path
        assert status != 200 or run not in repr(body)


async def test_a_person_reads_their_own_runs_and_with_a_scope_the_tenants(site, clerk):
    shop = await site.client("shop")
    own = [(await client.start(LINK, initiator="clerk")).id for client in (shop, site.local())]
    other, foreign = (await shop.start(LINK)).id, (await site.local("acme").start(LINK, initiator="clerk")).id

    async def seen():
        return {run["id"] for run in (await clerk.call("GET", "/v1/runs", live="true"))[1]["runs"]}

    assert await seen() == set(own)
    assert (await clerk.call("GET", f"/v1/runs/{own[0]}"))[1]["steps"][0]["handle"] is None
    await site.local().save_person("clerk", scopes=["read"])
    assert await seen() == {*own, other}
    assert (await clerk.call("POST", f"/v1/runs/{other}/cancel"))[0] == 403
    await site.local().save_person("clerk", scopes=["read", "drive"])
    assert [(await clerk.call("POST", f"/v1/runs/{run}/cancel"))[0] for run in (other, foreign)] == [200, 404]


async def test_a_person_finds_and_answers_an_approval_without_seeing_its_run(site, clerk):
    shop, portal = await site.client("shop"), await site.client("portal")
    run = (await shop.start(approval(title="Refund ${{ input.n }}?", proof="presence"), {"n": 90})).id

    async def listed():
        return (await clerk.call("GET", "/v1/approvals"))[1]["approvals"]

    [mine] = await until(listed)
    assert (mine["run"], mine["title"]) == (run, "Refund 90?")
    assert (await clerk.call("GET", f"/v1/runs/{run}"))[0] == 404
    for shown, status in (("00", 409), (mine["shown"], 204)):
        vote = {"vote": "approved", "node": mine["node"], "shown": shown}
        assert (await clerk.call("POST", f"/v1/runs/{run}/votes", **vote))[0] == status
    assert (await shop.wait(run)).status == "completed"
    assert (await site.storage.store.range("ask/")).items == []
    await shop.start(approval())
    await asked(shop.acting_for("clerk"))
    assert (await portal.acting_for("clerk").approvals()).approvals == []


async def test_approvals_come_in_bounded_pages_by_name_role_or_long_list(site, monkeypatch):
    admin, crowd = site.local(), [f"member{n}" for n in range(asking.MAX_ASKED + 1)]
    await admin.save_person("clerk", roles=["finance"])
    lists = [["clerk"], ["role:finance", "clerk"], [*crowd, "clerk"], ["role:finance"], crowd, ["treasurer"]]
    runs = [(await admin.start(approval(approvers=each))).id for each in lists]
    clerk = admin.acting_for("clerk")
    await asked(clerk, 4)
    for limit, examined in ((1, 200), (50, 2)):
        monkeypatch.setattr(approvals, "MAX_EXAMINED", examined)
        pages = [await clerk.approvals(limit=limit)]
        while pages[-1].cursor:
            pages.append(await clerk.approvals(limit=limit, cursor=pages[-1].cursor))
        assert all(len(page.approvals) <= min(limit, examined) for page in pages)
        assert [each.run for page in pages for each in page.approvals] == sorted(runs[:4], reverse=True)


async def test_a_cell_shows_no_approval_above_its_clearance(tmp_path):
    secret = approval(approvers=["clerk"], title="the plan")
    secret["metadata"]["placement"] = {"clearance": "secret"}
    async with served(tmp_path, clearance="public") as site, cellmesh.open(site.home.path) as cleared:
        await cleared.save_person("clerk")
        await cleared.start(secret)
        [seen] = await asked((await site.client("shop")).acting_for("clerk"))
        assert seen.title is None and "clearance" in seen.withheld


async def test_a_callback_that_this_browser_did_not_begin_is_refused(site):
    for state in ("", "a.b", "é"):
        page = await site.http.get("/signin/callback", params={"state": state, "code": "c"})
        assert page.status == 400 and not page.cookies


def test_an_id_token_is_believed_only_if_all_of_it_fits():
    provider, now = (
        Provider(issuer="https://id.example", client_id="mesh", audiences=("other",)),
        int(time.time()),
    )
    key, stranger = (jwk.ECKey.generate_key("P-256", {"kid": "k"}) for _ in range(2))
    good = {"iss": provider.issuer, "aud": "mesh", "sub": "clerk", "nonce": "n", "iat": now, "exp": now + 600}
    published = {"keys": [key.as_dict(private=False)]}

    def token(key=key, alg="ES256", **changes):
        claims = {name: value for name, value in (good | changes).items() if value is not None}
        return jwt.encode({"alg": alg, "kid": "k"}, claims, key)

    for fit in (token(), token(aud=["mesh", "other"], azp="mesh")):
        assert checked_claims(fit, published, provider, "n")["sub"] == "clerk"
    changes = [{"iss": "https://id.example/"}, {"aud": "other"}, {"aud": ["mesh", "other"]}, {"azp": "other"}]
    changes += [{"aud": ["mesh", "other", "stranger"], "azp": "mesh"}]
    changes += [{"nonce": "m"}, {"exp": now - 600}, {"iat": now + 3600}, *({name: None} for name in good)]
    unsigned = f"eyJhbGciOiJub25lIn0.{token().split('.')[1]}."
    shared = token(jwk.OctKey.generate_key(256), "HS256")
    for unfit in (*(token(**each) for each in changes), token(stranger), unsigned, shared, "", "a.b.c"):
        with pytest.raises(ProviderError):
            checked_claims(unfit, published, provider, "n")


def test_a_provider_must_be_reached_by_https():
    with pytest.raises(ConfigError, match="`issuer` must be an https address"):
        configure(
            api={"sign_in": {"providers": {"default": {"issuer": "http://id.example", "client_id": "m"}}}}
        )
