"""A person lends their presence to a caller: consent, code, key and withdrawal."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest
from yarl import URL

import cellmesh
from cellmesh import Proof
from cellmesh.cell.client import remotes
from cellmesh.cell.service.identity import credentials
from cellmesh.journal.store.contract import scan
from tests.support.api import LINK, QUICK, served
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.people import RETURN, Visit, approval, asked, signed_in
from tests.support.runs import until

DAY = 86_400
PRESENT = {"proofs": ["presence"], "presence_return": RETURN}


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


@pytest.fixture
async def shop(site):
    return await site.client("shop", **PRESENT)


@pytest.fixture
async def clerk(site):
    async with signed_in(site.url, site.local(), "clerk") as visit:
        yield visit


async def key_of(visit, client, name="shop"):
    return (await client.redeem_presence(await visit.code(name))).key


async def stored(site, *prefixes):
    return [item for prefix in prefixes for item in [each async for each in scan(site.storage.store, prefix)]]


@pytest.mark.parametrize("over", ["http", "in process"])
async def test_a_code_buys_one_key_that_proves_the_person(site, shop, clerk, over):
    client, state = shop if over == "http" else site.local(), 'a&b="<c>" é'
    back = await clerk.consent(state=state)
    assert str(back).startswith(RETURN + "&") and back.query["state"] == state
    tries = await asyncio.gather(
        *(client.redeem_presence(back.query["code"]) for _ in range(5)), return_exceptions=True
    )
    [made] = [each for each in tries if not isinstance(each, cellmesh.Unproven)]
    assert (made.person, made.expires_in) == ("clerk", 14 * DAY)
    proof = Proof.presence(made.key)
    me = await client.acting_for(proof).me()
    assert (me.person, me.proof) == ("clerk", "presence") and 13 * DAY < proof.expires_in <= 14 * DAY
    assert (await client.acting_for(proof).start(QUICK)).initiator == "clerk"
    secrets = [made.key, back.query["code"], *(cookie.value for cookie in clerk.http.cookie_jar)]
    kept = repr(await stored(site, credentials.CREDENTIALS, credentials.EXPIRIES)) + repr(proof)
    assert "clerk" in kept and not any(secret[-64:] in kept for secret in secrets)


async def test_a_code_and_a_key_are_for_one_caller(site, shop, clerk):
    others = [await site.client("portal", **PRESENT), await site.client("shop", tenant="other", **PRESENT)]
    code = await clerk.code()
    for other in others:
        with pytest.raises(cellmesh.Unproven):
            await other.redeem_presence(code)
    key = (await shop.redeem_presence(code)).key
    for other in others:
        with pytest.raises(cellmesh.ProofExpired):
            await other.acting_for(Proof.presence(key)).me()


async def test_a_code_lasts_two_minutes(shop, clerk, later):
    early, late = await clerk.code(), await clerk.code()
    later(seconds=60)
    await shop.redeem_presence(early)
    later(seconds=60)
    with pytest.raises(cellmesh.Unproven, match="older than 120 s"):
        await shop.redeem_presence(late)


async def test_only_use_past_half_its_life_extends_a_key(site, shop, clerk, later):
    proof = Proof.presence(await key_of(clerk, shop))
    later(days=6)
    await shop.acting_for(proof).runs()
    assert round(proof.expires_in / DAY) == 8
    later(days=2)
    assert round((await shop.presence_status(proof.value)).expires_in / DAY) == 6
    await shop.acting_for(proof).runs()
    assert round(proof.expires_in / DAY) == 14
    later(days=13)
    await credentials.sweep(site.storage.store)
    assert (await shop.presence_status(proof.value)).person == "clerk"
    later(days=1)
    with pytest.raises(cellmesh.ProofExpired):
        await shop.acting_for(proof).runs()


async def test_a_bad_proof_writes_nothing(site, shop, clerk):
    key, session = await key_of(clerk, shop), next(iter(clerk.http.cookie_jar)).value
    wrong = ["clerk", key[:-1] + "x", key[:-1], await clerk.code(), session, "cmp" + session[3:]]
    before = await stored(site, credentials.CREDENTIALS, "run/", "key/")
    for value in wrong:
        with pytest.raises(cellmesh.Unproven):
            await shop.acting_for(Proof.presence(value)).start(QUICK, key="k")
    await site.local().change_caller("shop", proofs=["asserted"])
    for call in (shop.acting_for(Proof.presence(key)).start(QUICK), shop.presence_status(key)):
        with pytest.raises(cellmesh.Unproven, match="not granted"):
            await call
    assert await stored(site, credentials.CREDENTIALS, "run/", "key/") == before


async def test_the_browser_returns_only_to_the_announced_address(site, shop, clerk):
    await site.credentials("silent", proofs=["presence"])
    await site.credentials("ungranted", presence_return=RETURN)
    elsewhere = {"redirect_uri": "http://127.0.0.1:9/elsewhere"}
    cases = [{"client_id": name} for name in ("silent", "ungranted", "nobody")]
    for case in (*cases, elsewhere, {"state": ""}, {"state": "s" * 1025}, {"state": "a\nb"}):
        query = {"client_id": "shop", "state": "s"} | case
        page = await clerk.http.get("/presence", params=query, allow_redirects=False)
        assert page.status in (400, 403) and "Refresh" not in page.headers, case
    for change in (elsewhere, {"csrf": "0"}):
        page = await clerk.submit("/presence?client_id=shop&state=s", answer="allow", **change)
        assert page.status in (400, 403) and "Refresh" not in page.headers
    assert await clerk.consent(answer="deny") == URL(RETURN + "&state=s&error=access_denied")
    assert "No program" in await (await clerk.http.get("/account")).text()


async def test_a_handshake_announces_the_address_too(site, clerk):
    partner = await site.client("partner", proofs=["presence"])
    versions, back = (
        {"oldest_wire": remotes.OLDEST_WIRE, "wire": remotes.WIRE},
        "https://partner.example/back",
    )
    await partner.call(remotes.Handshake(**versions, presence_url=back))
    assert str(await clerk.consent("partner")).startswith(back + "?state=s&code=")


async def test_a_return_address_is_https_or_loopback(site, shop):
    bad = ["", "http://shop.example/", "javascript:1", "https://a@shop.example/", "https://shop.example/#a"]
    for address in (*bad, "https://shop.example/\\", "https://shop.example:port/", "https://shop.example/ a"):
        with pytest.raises(cellmesh.Invalid) as refusal:
            await shop.change_caller("shop", presence_return=address)
        assert refusal.value.field == "presence_return"
    changed = await shop.change_caller("shop", presence_return="https://shop.example/back")
    assert changed.presence_return == "https://shop.example/back"


async def test_withdrawing_ends_one_callers_keys_codes_and_streams(site, shop, clerk):
    portal = await site.client("store", **PRESENT)
    keys, code = [await key_of(clerk, shop) for _ in range(2)], await clerk.code()
    kept, run = await key_of(clerk, portal, "store"), (await shop.start(LINK)).id
    events = shop.acting_for(Proof.presence(keys[0])).follow(run)
    await anext(events)
    page = await (await clerk.submit("/account")).text()
    assert "Withdraw store" in page and "Withdraw shop" not in page
    for key in keys:
        with pytest.raises(cellmesh.ProofExpired):
            await shop.presence_status(key)
    with pytest.raises(cellmesh.Unproven):
        await shop.redeem_presence(code)
    await shop.cancel(run)
    with pytest.raises(cellmesh.ProofExpired):
        async for event in events:
            assert event.entry.kind != "cancel"
    assert (await portal.presence_status(kept)).person == "clerk"


async def test_an_extension_that_races_a_withdrawal_loses(site, shop, clerk, later):
    key, store = await key_of(clerk, shop), site.storage.store
    held = await credentials.find(site.storage, key, credentials.Kind.KEY)
    await clerk.submit("/account")
    later(days=8)
    await credentials.extend(store, held)
    with pytest.raises(cellmesh.ProofExpired):
        await shop.presence_status(key)


@pytest.mark.parametrize("what", ["block", "person", "caller"])
async def test_a_key_does_not_outlive_a_block_or_a_removal(site, shop, clerk, what):
    key, admin = await key_of(clerk, shop), site.local()
    if what == "caller":
        await admin.remove_caller("shop")
        shop = await site.client("shop", **PRESENT)
    else:
        await (admin.save_person("clerk", blocked=True) if what == "block" else admin.remove_person("clerk"))
        with pytest.raises(cellmesh.Unproven, match="unknown or blocked"):
            await shop.presence_status(key)
        await admin.save_person("clerk", blocked=False)
        assert (await clerk.call("GET", "/v1/me"))[0] == 401
    with pytest.raises(cellmesh.ProofExpired):
        await shop.presence_status(key)


async def test_what_has_run_out_is_swept_and_what_is_held_is_bounded(site, shop, clerk, later):
    await key_of(clerk, shop)
    await clerk.code()
    links = [
        await site.local().sign_in_link("clerk", seconds=600 + n) for n in range(credentials.MAX_HELD + 1)
    ]
    assert [(await site.http.get(link.path)).status for link in links[:2]] == [404, 200]
    for seconds, left in ((0, credentials.MAX_HELD + 3), (1000, 2), (DAY, 1), (14 * DAY, 0)):
        later(seconds=seconds)
        await credentials.sweep(site.storage.store)
        assert (
            len(await stored(site, credentials.CREDENTIALS))
            == len(await stored(site, credentials.EXPIRIES))
            == left
        )


async def test_two_people_approve_through_presence(site, tmp_path):
    shop = await site.client("shop", proofs=["presence", "asserted"], presence_return=RETURN)
    acting = {}
    for name in ("clerk", "treasurer", "controller"):
        async with signed_in(site.url, site.local(), name, roles=["finance"]) as visit:
            acting[name] = shop.acting_for(Proof.presence(await key_of(visit, shop)))
    run = (await acting["clerk"].start(approval(two_person=True))).id
    await asked(acting["treasurer"])
    for client, why in ((shop.acting_for("treasurer"), "`presence`"), (acting["clerk"], "started this run")):
        assert (await client.approvals()).approvals == []
        with pytest.raises(cellmesh.Conflict, match=why):
            await client.approve(run)
    await acting["treasurer"].approve(run)
    assert (await acting["treasurer"].approvals()).approvals == []
    with pytest.raises(cellmesh.Conflict, match="already voted"):
        await acting["treasurer"].approve(run)
    await acting["controller"].approve(run)
    assert (await shop.wait(run)).status == "completed"
    votes = [entry.detail async for entry in shop.journal(run) if entry.kind == "vote"]
    assert {vote["voter"]: vote["scheme"] for vote in votes} == {
        "treasurer": "presence",
        "controller": "presence",
    }
    (tmp_path / "bundle").write_bytes(await shop.export(run))
    root = str(site.home.path / "root.pub")
    report = await asyncio.to_thread(Cli(tmp_path).json, "verify", "bundle", "--root", root)
    assert report["verdict"] == "complete"


async def test_a_serving_cell_sweeps(tmp_path, later, monkeypatch):
    async with mesh(tmp_path) as cells:
        await cells.client.save_person("clerk")
        later(days=-1)
        await cells.client.sign_in_link("clerk")
        monkeypatch.undo()

        async def swept():
            return not await stored(cells, credentials.CREDENTIALS, credentials.EXPIRIES)

        assert not await swept()
        await cells.add("a")
        await until(swept)


async def test_a_session_and_a_withdrawal_hold_on_another_cell_at_once(tmp_path):
    async with mesh(tmp_path) as cells, AsyncExitStack() as stack:
        enter = stack.enter_async_context
        a, b = await asyncio.gather(cells.add("a"), cells.add("b"))
        made = await cells.client.add_caller("shop", **PRESENT)
        at_a, at_b = [
            await enter(cellmesh.connect(cell.url, client_id="shop", client_secret=made.client_secret))
            for cell in (a, b)
        ]
        clerk = await enter(signed_in(a.url, cells.client, "clerk"))
        proof = Proof.presence(await key_of(clerk, at_b))
        assert (await at_a.acting_for(proof).me()).person == "clerk"
        await Visit(await enter(aiohttp.ClientSession(b.url, cookie_jar=clerk.http.cookie_jar))).submit(
            "/account"
        )
        for client in (at_a, at_b):
            with pytest.raises(cellmesh.ProofExpired) as refusal:
                await client.acting_for(proof).runs()
            assert refusal.value.code == "identity_proof_expired"


async def test_a_caller_has_its_own_lifetime_and_a_shorter_one_counts_at_once(site, clerk, later):
    shop = await site.client("shop", presence_seconds=600, **PRESENT)
    assert "lasts for 10 minutes" in await (await clerk.http.get("/presence?client_id=shop&state=s")).text()
    used, idle = await key_of(clerk, shop), await key_of(clerk, shop)
    assert 590 < (await shop.presence_status(used)).expires_in <= 600
    await site.local().change_caller("shop", presence_seconds=100)
    later(seconds=60)
    await shop.acting_for(Proof.presence(used)).me()
    later(seconds=60)
    await credentials.sweep(site.storage.store)
    assert 30 < (await shop.presence_status(used)).expires_in <= 40
    with pytest.raises(cellmesh.ProofExpired):
        await shop.presence_status(idle)


async def test_a_caller_may_be_spared_the_question_but_not_the_sign_in(site, clerk):
    shop, address = await site.client("shop", consent=False, **PRESENT), "/presence?client_id=shop&state=s"
    back = URL((await clerk.http.get(address)).headers["Refresh"].removeprefix("0; url="))
    assert str(back).startswith(RETURN) and (await shop.redeem_presence(back.query["code"])).person == "clerk"
    assert (await site.http.get(address, allow_redirects=False)).headers["Location"].startswith("/signin")
    await site.local().change_caller("shop", consent=True)
    assert "Refresh" not in (await clerk.http.get(address)).headers
