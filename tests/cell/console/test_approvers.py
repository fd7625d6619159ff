"""What an approver meets, and the screens with the same forms. Tests share a cell, with a tenant each."""

import asyncio
import json
import re
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import expect

import cellmesh
from tests.support import oidc
from tests.support.api import ALL, document, served
from tests.support.browser import sign_in
from tests.support.cells import mesh
from tests.support.console import MARKUP, button, look, middle, places, poll, status
from tests.support.etcd import Etcd
from tests.support.firefox import firefox
from tests.support.needs import free_port
from tests.support.nginx import nginx
from tests.support.people import approval, asked

pytestmark = pytest.mark.asyncio(loop_scope="module")

AMOUNT = {"required": ["amount"], "properties": {"amount": {"type": "number", "minimum": 1}}}
FORM = {
    "type": "object",
    "required": ["amount", "cost_centre", "pay_by"],
    "properties": {
        "amount": {"anyOf": [{"type": "number"}, {"type": "string"}], "description": "In euros."},
        "cost_centre": {"oneOf": [{"const": 4100, "title": "Sales"}, {"const": 4200, "title": "Support"}]},
        "reference": {"type": "string", "pattern": "^R-[0-9]+$", "examples": ["R-12"]},
        "note": {"type": "string", "default": "As usual"},
        "copies_to": {"type": "array", "items": {"type": "string", "format": "email"}},
        "due": {"type": "string", "format": "date"},
        "pay_by": {"type": "string", "format": "date-time"},
        "parts": {"anyOf": [{"type": "integer", "maximum": 12}, {"type": "null"}], "default": None},
        "shipping": {"$ref": "#/$defs/Shipping"},
        "method": {"oneOf": [{"const": "cash", "title": "Cash"}, {"$ref": "#/$defs/Transfer"}]},
    },
    "$defs": {
        "Transfer": {"title": "Transfer", "required": ["iban"], "properties": {"iban": {"type": "string"}}},
        "Shipping": {
            "required": ["street"],
            "properties": {
                "street": {"type": "string"},
                "express": {"type": "boolean", "default": False},
                "then_to": {"$ref": "#/$defs/Shipping"},
            },
        },
    },
}
SHOW = {
    "account": 9007199254740993,
    "customer": {"name": MARKUP, "vat_checked": True, "phone": None},
    "lines": [{"item": "lamp", "unit_price": 40}, {"item": "desk", "unit_price": 900.125}],
    "flags": ["new customer", "large order"],
}
NUMBERS = {
    **dict.fromkeys(["1200,50", "1200.5", "1.200,50", "1,200.50", " 1\u202f200,5", "1'200.50"], "1200.5"),
    "1,20,000": "120000",
    "1.200.000": "1200000",
    "0,125": "0.125",
    "1.1250": "1.125",
    "1 200": "1200",
    "\u22127": "-7",
    ",5": "0.5",
    "007": "7",
    "1e-7": "1e-7",
    "9007199254740993": "9007199254740993",
    **dict.fromkeys(["1,200", "1.200", "1,2,3", "1.200.5", "12 00", "€5", "0x10", "-", "1.200,5,0"], None),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    async with served(tmp_path_factory.mktemp("mesh"), console=True) as site:
        yield site


@pytest.fixture
def admin(site, request):
    return site.local(request.node.name.replace("_", "-")[:40].strip("-"))


@pytest.fixture
def arrive(site, admin, new_page):
    async def arrive(name, scopes=(), **options):
        page = await new_page(**options)
        await sign_in(page, site.url, admin, name, roles=["finance"], scopes=scopes)
        return page

    return arrive


def card(page, title):
    return page.get_by_role("article", name=title, exact=True)


async def votes(client, run):
    return json.loads((await client.payloads((await client.wait(run)).id, "ask"))[-1].text)["votes"]


async def test_a_browser_that_would_round_a_number_shows_no_approval(admin, arrive):
    await admin.start(approval(title="Pay", show=SHOW))
    page = await arrive("clerk")
    await expect(card(page, "Pay")).to_be_visible()
    await page.add_init_script("delete JSON.rawJSON")
    await page.reload()
    await expect(page.get_by_text("This browser would round")).to_be_visible()
    await expect(card(page, "Pay")).to_have_count(0)


async def test_a_form_takes_what_people_type_and_keeps_it(admin, arrive):
    run = (
        await admin.start(approval(title="Pay", description="It is above the limit.", form=FORM, show=SHOW))
    ).id
    page = await arrive("clerk", timezone_id="Europe/Berlin")
    shown = page.locator(".shown")
    await expect(shown.get_by_role("row")).to_have_text(["ItemUnit price", "lamp40", "desk900.1250"])
    await expect(shown).to_contain_text(f"9007199254740993CustomerName{MARKUP}Vat checkedYesPhonenone")

    await page.get_by_label("Amount").fill("1.200")
    await button(page, "Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("correct: Amount, Cost centre, Pay by.")
    await expect(page.get_by_label("Amount")).to_be_focused()
    await button(page, "1200, a whole number").click()
    await expect(page.get_by_label("Amount")).to_have_value("1200")
    await page.get_by_label("Amount").fill("-1,125")
    await button(page, "Approve").click()
    await button(page, "-1,125, between -1 and -2").click()
    await expect(page.get_by_label("Amount")).to_have_value("-1,1250")
    await expect(page.get_by_label("Amount")).to_have_accessible_description("In euros.")
    await page.get_by_label("Cost centre").select_option(label="Support")
    await page.get_by_label("Method").select_option(label="Transfer")
    for _ in range(3):
        await button(page, "Add to Copies to").click()
    typed = {"Amount": "1200,50", "Reference": "12", "Note": "", "Due": "2030-01-31", "Parts": "13"}
    typed |= {
        "Pay by": "2030-07-01T09:30",
        "Iban": "DE02",
        "Copies to 2": "a@example.org",
        "Copies to 3": "b",
    }
    for label, text in typed.items():
        await page.get_by_label(label, exact=True).fill(text)
    await button(page, "Remove Copies to 1").click()
    await page.get_by_label("Shipping").check()
    await expect(page.get_by_label("Then to")).not_to_be_checked()
    await page.get_by_label("Street").fill("changed my mind")
    await page.get_by_label("Shipping").uncheck()
    await page.get_by_label("Comment").fill("Checked")

    await page.get_by_role("link", name="clerk").click()
    await page.get_by_role("link", name="Go to my approvals").click()
    await button(page, "Approve").click()
    await expect(page.locator(".fault:visible")).to_have_text(
        [
            "This is not in the expected form, such as R-12.",
            "This is not in the expected form, such as name@example.com.",
            "This must be 12 or less.",
        ]
    )
    await expect(page.get_by_role("alert")).to_contain_text("correct: Reference, Copies to 3, Parts.")
    await look(page, "form")
    for label, text in {"Reference": "", "Copies to 3": "b@example.org", "Parts": ""}.items():
        await page.get_by_label(label, exact=True).fill(text)
    await button(page, "Approve").click()
    await expect(page.get_by_text("Nothing waits for your vote.")).to_be_visible()
    [vote] = await votes(admin, run)
    assert vote["comment"] == "Checked"
    assert vote["answers"] == {
        "amount": 1200.5,
        "cost_centre": 4200,
        "note": "",
        "copies_to": ["a@example.org", "b@example.org"],
        "due": "2030-01-31",
        "pay_by": "2030-07-01T09:30:00+02:00",
        "parts": None,
        "method": {"iban": "DE02"},
    }
    assert await page.evaluate("sessionStorage.length") == 0

    read = """async (texts) => {
        const { typedNumber } = await import("/console/forms/numbers.js");
        return texts.map((text) => {
            try { return JSON.stringify(typedNumber(text)) } catch { return null }
        });
    }"""
    assert dict(zip(NUMBERS, await page.evaluate(read, list(NUMBERS)), strict=True)) == NUMBERS


async def test_a_card_stays_in_place_and_says_what_became_of_it(admin, arrive, later):
    kinds = {
        "Signed": {"proof": "signature"},
        "Away": {},
        "Late": {"timeout": "1h"},
        "Cancelled": {},
        "Lost": {"quorum": 2},
        "Rejected": {},
        "Erased": {},
        "Mine": {},
    }
    runs = {
        title: (await admin.start(approval(title=title, **more), label=title)).id
        for title, more in kinds.items()
    }
    await admin.save_person("controller", roles=["finance"])
    await asked(admin.acting_for("controller"), len(kinds) - 1)
    page = await arrive("clerk")
    await expect(page.get_by_role("article")).to_have_count(len(kinds))
    await expect(card(page, "Signed")).to_contain_text("This needs your signature")
    await expect(button(card(page, "Signed"), "Approve")).to_have_count(0)

    await card(page, "Away").get_by_label("Comment").fill("Half of a thought")
    await page.goto("about:blank")
    await admin.reject(runs["Away"], "controller", comment="Paid last week")
    await page.go_back()
    await expect(card(page, "Away")).to_contain_text("controller rejected: “Paid last week”")
    await expect(card(page, "Away").get_by_label("Comment")).to_have_value("Half of a thought")

    await expect(page.get_by_role("article")).to_have_count(len(kinds))
    await expect(card(page, "Mine")).to_contain_text("0 of 1 approval. Yours would be the last.")
    pointer, before = await middle(button(card(page, "Mine"), "Approve")), await places(page)
    await page.mouse.click(*pointer)
    await expect(page.locator("#toast")).to_have_text("You approved: Mine")
    await page.mouse.click(*pointer)
    await admin.cancel(runs["Cancelled"])
    later(hours=1)
    await poll(page)
    await expect(card(page, "Mine")).to_contain_text("You approved this. It is decided.")
    await expect(card(page, "Cancelled")).to_contain_text("The run was cancelled.")
    await expect(card(page, "Late")).to_contain_text("This timed out")
    assert await places(page) == before

    async def overtaken(route):
        await admin.reject(runs["Rejected"], "controller", comment="Wrong account")
        await route.continue_()

    async def reply_lost(route):
        await route.fetch()
        await route.abort()

    await page.route(f"**/{runs['Rejected']}/votes", overtaken)
    await button(card(page, "Rejected"), "Approve").click()
    await expect(card(page, "Rejected")).to_contain_text(
        "controller rejected this. Your vote was not counted."
    )
    await expect(card(page, "Rejected")).to_contain_text("Wrong account")

    async def erased(route):
        await admin.wait((await admin.cancel(runs["Erased"])).id)
        await admin.erase(label="Erased")
        await route.continue_()

    await page.route("**/votes", erased, times=1)
    await button(card(page, "Erased"), "Approve").click()
    await expect(card(page, "Erased")).to_contain_text("waits for your vote. Your vote was not counted.")
    await expect(card(page, "Erased").get_by_text("Yours would be the last")).to_be_hidden()
    with pytest.raises(cellmesh.Conflict, match="has ended, and its data has been erased"):
        await admin.approve(runs["Erased"], "controller")
    await page.route("**/votes", lambda route: route.abort(), times=1)
    await button(card(page, "Lost"), "Approve").click()
    await expect(card(page, "Lost").get_by_role("alert")).to_contain_text("No answer came back")
    await page.route("**/votes", reply_lost)
    await button(card(page, "Lost"), "Approve").click()
    await expect(card(page, "Lost")).to_contain_text("You approved this. It needs 1 more.")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await look(page, "settled")


async def test_an_approval_ends_with_the_timeout_of_a_step_around_it(admin):
    def within(timeout):
        return document(each={"type": "parallel", "over": [1], "timeout": timeout, "body": body})

    body = {"nodes": approval(timeout="2d")["nodes"]}
    await admin.save_person("clerk", roles=["finance"])
    await admin.start(within("1h"))
    [waiting] = await asked(admin.acting_for("clerk"))
    assert round((waiting.deadline - waiting.started).total_seconds() / 3600) == 1
    late = await admin.wait((await admin.start(within("200ms"))).id)
    assert (await admin.approval(late.id)).status == "timed_out"


async def test_a_second_sign_in_and_a_used_link_lead_on(site, admin, arrive):
    async def elsewhere(name):
        """As in another tab, which has the same cookies."""
        link = site.url + (await admin.sign_in_link(name)).path
        assert (await page.request.post(f"{site.url}/signin/link", form={"code": link})).ok
        return link

    runs = {title: (await admin.start(approval(title=title))).id for title in ("One", "Two")}
    page = await arrive("clerk")
    await card(page, "Two").get_by_label("Comment").fill("Private")
    await elsewhere("clerk")
    await button(card(page, "One"), "Approve").click()
    assert [vote["voter"] for vote in await votes(admin, runs["One"])] == ["clerk"]

    await admin.save_person("deputy", roles=["finance"])
    link = await elsewhere("deputy")
    # A call that left with the old cookie gets 401. The page must not then reload as the deputy.
    await page.route("**/votes", lambda route: route.fulfill(status=401), times=1)
    await button(card(page, "Two"), "Approve").click()
    await expect(card(page, "Two").get_by_role("alert")).to_contain_text("now signed in as deputy")
    assert (await admin.approval(runs["Two"])).votes == ()
    await page.goto(link)
    await look(page, "used-link")
    await page.get_by_role("link", name="Go to my approvals").click()
    await expect(card(page, "Two").get_by_label("Comment")).to_have_value("")
    await page.get_by_role("link", name="Sign out").click()
    await button(page, "Sign out").click()
    await expect(page.get_by_role("heading")).to_have_text("You are signed out")
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_workflow_is_started_and_its_schedule_paused_triggered_and_backfilled(admin, arrive):
    name, fan = (
        "pay/out?",
        {"type": "parallel", "over": [1], "body": {"nodes": {"each": {"type": "parallel"}}}},
    )
    await admin.publish(document(name, old={"type": "parallel"}))
    head = {"description": "Pays a supplier.", "inputs": AMOUNT, "output": "${{ input.amount }}"}
    await admin.publish(
        document(name, [{"from": "check", "to": "fan"}], head, check={"type": "parallel"}, fan=fan)
    )
    await admin.save_schedule("yearly", name, "0 0 1 1 *", input={"amount": 5}, overlap="allow")
    page = await arrive("operator", ALL)
    await page.get_by_role("link", name="Workflows").click()
    await page.get_by_role("link", name=name).click()
    await page.get_by_label("Amount").fill("0,5")
    await page.get_by_role("link", name="Version 1").click()
    await expect(page.locator(".node")).to_have_text([re.compile("^old")])
    await expect(button(page, "Start")).to_have_count(0)
    await page.get_by_role("link", name="Version 2", exact=True).click()
    await button(page, "fan").click()
    await button(page, "Start").click()
    await expect(page.get_by_label("Amount")).to_have_accessible_description("This must be 1 or more.")
    await look(page, "workflow")
    await button(page, "Open its body").click()
    await expect(button(page, "each")).to_be_visible()

    async def reply_lost(route):
        await route.fetch()
        await route.abort()

    await page.get_by_label("Amount").fill("12,5")
    await page.route("**/v1/runs", reply_lost, times=1)
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await button(page, "Start").click()
    await expect(status(page)).to_be_visible()
    [run] = (await admin.runs()).runs
    assert ((await admin.wait(run.id)).output, run.initiator) == (12.5, "operator")

    await page.get_by_role("link", name="Schedules").click()
    await button(page, "Pause").click()
    await button(page, "Pause the schedule").click()
    await expect(button(page, "Resume")).to_be_visible()
    assert (await admin.schedules())[0].paused
    await look(page, "schedules")
    await button(page, "Backfill").click()
    await page.get_by_label("From").fill("2021-06-01T00:00")
    await page.get_by_label("Before").fill("2024-06-01T00:00")
    await button(page, "Preview").click()
    await expect(page.get_by_role("dialog").last).to_contain_text("3 due times had no run")
    assert len((await admin.runs()).runs) == 1
    await look(page, "backfill")
    await button(page, "Start 3 runs").click()
    await expect(page.locator("tbody tr")).to_have_count(3)
    await page.go_back()
    await button(page, "Run now").click()
    await button(page, "Start the run").click()
    await expect(status(page)).to_be_visible()
    assert len((await admin.runs(label="schedule:yearly")).runs) == 4

    await page.get_by_role("link", name="API").click()
    await page.get_by_role("link", name="Schedules", exact=True).click()
    await expect(page.locator("#save_schedule").get_by_role("rowheader").first).to_have_text("name required")
    await look(page, "reference")


async def test_two_people_vote_at_once_on_etcd_behind_nginx_with_tls_and_openid(tmp_path, new_page):
    port, issuer = free_port(), free_port()
    url = f"https://127.0.0.1:{port}"
    login = {"url": url, "providers": {"default": {"issuer": oidc.issuer(issuer), **oidc.CLIENT}}}

    async def log_in(name, scopes):
        await admin.save_person(name, roles=["finance"], scopes=scopes)
        page = await new_page(ignore_https_errors=True)
        await page.goto(f"{url}/#/approvals")
        await page.get_by_label("Login").fill(name)
        await button(page, "Go").click()
        await expect(page.get_by_role("article")).to_have_count(3)
        return page

    async def press(page, title, label):
        await button(card(page, title), label).click()

    async with AsyncExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path))
        cells = await stack.enter_async_context(mesh(tmp_path, etcd.address))
        admin, config = cells.client, {"api": {"sign_in": login}}
        pair, _ = await asyncio.gather(
            cells.several(["east", "west"], skills=None, config=config),
            stack.enter_async_context(oidc.provider(issuer, url)),
        )
        await stack.enter_async_context(nginx(tmp_path, port, pair))
        kinds = {"Both": {"two_person": True}, "Either": {}, "Disputed": {"quorum": 2, "form": AMOUNT}}
        runs = {
            title: (await admin.start(approval(title=title, **more), anonymous=True)).id
            for title, more in kinds.items()
        }
        pages = first, second = await asyncio.gather(log_in("treasurer", ["read"]), log_in("controller", []))
        assert (await admin.sign_in_link("treasurer")).url.startswith(f"{url}/signin/link?")

        await asyncio.gather(*(press(page, "Both", "Approve") for page in pages))
        assert {vote["voter"] for vote in await votes(admin, runs["Both"])} == {"treasurer", "controller"}

        # Both votes leave their browsers before either reaches a cell.
        both = asyncio.Barrier(2)

        async def together(route):
            await both.wait()
            await route.continue_()

        for page in pages:
            await page.route("**/votes", together, times=1)
        await asyncio.gather(press(first, "Either", "Approve"), press(second, "Either", "Reject"))
        [vote] = (await admin.approval((await admin.wait(runs["Either"])).id)).votes
        winner, loser = pages if vote.voter == "treasurer" else pages[::-1]
        await expect(card(winner, "Either")).to_contain_text(f"You {vote.vote} this.")
        await expect(card(loser, "Either")).to_contain_text(re.compile(f"{vote.voter} .*was not counted"))

        await card(second, "Disputed").get_by_label("Amount").fill("7")
        await card(first, "Disputed").get_by_label("Amount").fill("9")
        await card(first, "Disputed").get_by_label("Comment").fill("Fine by me")
        await press(first, "Disputed", "Approve")
        await expect(card(first, "Disputed")).to_contain_text("You approved this. It needs 1 more.")
        await poll(second)
        await expect(card(second, "Disputed")).to_contain_text(
            "1 of 2 approvals. Yours would be the last.treasurer approved: “Fine by me”"
        )
        await expect(card(second, "Disputed").get_by_label("Amount")).to_have_value("7")
        await look(second, "two-people")

        # A stream that the proxy held back would give nothing while the run is live.
        streamed = """(run) => new Promise((resolve) => new EventSource(`/v1/runs/${run}/events`)
            .addEventListener("entry", ({ data }) => data.includes('"kind":"vote"') && resolve(true)))"""
        assert await asyncio.wait_for(first.evaluate(streamed, runs["Disputed"]), 60)
        await press(second, "Disputed", "Reject")
        await admin.wait(runs["Disputed"])
        await poll(first)
        await expect(card(first, "Disputed")).to_contain_text(
            "controller rejected this. You had approved it."
        )
        [cookie] = [each for each in await first.context.cookies(url) if each["name"].endswith("session")]
        assert cookie["secure"] and cookie["name"].startswith("__Host-")


async def test_firefox_votes_and_draws_the_run(site, admin, tmp_path):
    run = (await admin.start(approval(title="Pay", form=AMOUNT, show=SHOW))).id
    await admin.save_person("operator", roles=["finance"], scopes=ALL)
    async with firefox(tmp_path) as tab:
        await tab.goto(site.url + (await admin.sign_in_link("operator")).path + "&next=/%23/approvals")
        await tab.click("button", "Sign in")
        await tab.find(".shown", "9007199254740993")
        await tab.click("article input")
        await tab.type("1200,50")
        await tab.click("button", "Approve")
        await tab.find(".outcome", "You approved this.")
        assert (await votes(admin, run))[0]["answers"] == {"amount": 1200.5}
        await tab.click("article a", "refund")
        await tab.find(".node", "human_approval · completed")
