"""What an engineer on call sees when a run goes wrong, and does about it."""

import asyncio
import json
import re
from itertools import pairwise

import pytest
from playwright.async_api import expect

import cellmesh
from cellmesh.coordinator.lifecycle import archive
from tests.support.api import LINK, document
from tests.support.cli import Cli
from tests.support.console import (
    HELD,
    MARKUP,
    NARROW,
    WORK,
    button,
    details,
    look,
    node,
    places,
    poll,
    status,
)
from tests.support.runs import until
from tests.support.scripted import END, asks_for, scripted, streams

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHATTY = """
import pathlib, time
import cellmesh

@cellmesh.skill
def copy(gate, text):
    print(text)
    cellmesh.context().heartbeat({"page": 7})
    while not pathlib.Path(gate).exists():
        time.sleep(0.05)
    raise KeyError("sofa")
"""


def dialog(page):
    return page.get_by_role("dialog").last


def title(page):
    return details(page).get_by_role("heading", level=2)


async def report(cell, run):
    (bundle := cell.folder / "run.bundle").write_bytes(await cell.client.export(run))
    Cli(cell.folder)("verify", bundle, "--root", "home/root.pub", "--report", "run.html")
    return (cell.folder / "run.html").as_uri()


def chain(*names):
    return [{"from": one, "to": other} for one, other in pairwise(names)]


async def test_a_failed_item_in_a_child_is_found_and_rerun_alone(cell, visit):
    bill = WORK | {"input": {"value": "${{ item }}", "fails": "${{ item == 52 }}"}}
    each = {"type": "parallel", "over": list(range(53)), "tolerate": 1, "body": {"nodes": {"bill": bill}}}
    post = WORK | {"input": {"value": "post", "fails": True}}
    await cell.client.publish(document("billing", chain("each", "post"), each=each, post=post))
    sub = {"type": "subgraph", "workflow": "billing"}
    await cell.client.publish(document("booking", book=WORK | {"compensate": WORK}))
    nodes = {"first": WORK, "booked": sub | {"workflow": "booking"}, "sub": sub}
    top = (await cell.client.start(document(edges=chain(*nodes), **nodes))).id
    await cell.finish(top)
    _, child = [each.detail["run"] for each in await cell.entries(top, "child")]
    page = await visit(cell, at=f"runs/{child}")
    await expect(page.get_by_text("went on from 1 failure")).to_contain_text("each[52]/bill")
    await node(page, "each").click()
    await expect(details(page).locator(".inner li").first).to_have_text("each[52]/billfailed")
    await button(page, "Open its body").click()
    await node(page, "bill", "failed").click()
    await expect(details(page)).to_contain_text("no good: 52")
    await look(page, "failed-item")

    await page.route("**/payloads?*", lambda route: route.abort())
    await page.get_by_label("Pass or item").select_option("7")
    await expect(title(page)).to_have_text("each[7]/bill")
    assert "each%22%2C7" in page.url
    await expect(details(page).get_by_role("alert")).to_contain_text("does not answer")
    await page.unroute("**/payloads?*")
    await poll(page)
    await expect(details(page)).to_contain_text('"value": 7')
    await expect(details(page).get_by_role("alert")).to_have_count(0)

    cell.done.clear()
    await button(page, "Rerun from here").click()
    await expect(dialog(page)).to_contain_text("Rerun from sub/each[7]/bill")
    await button(page, "Start the rerun").click()
    await expect(node(page, "sub", "failed")).to_be_visible()
    await expect(node(page, "first", "reused")).to_be_visible()
    assert [value for value in cell.done if value is not None] == [7]

    [rerun] = (await cell.client.get(top)).reruns
    await archive.rewrite(cell.storage, child, lambda journal: journal.redacting([0]))
    await page.goto(f"{cell.url}/#/runs/{child}")
    await expect(page.get_by_text("This was rerun as")).to_contain_text(rerun)
    await page.get_by_role("link", name="open its step there").click()
    await expect(title(page)).to_have_text("sub")
    await expect(page.get_by_text("It cannot be rerun")).to_contain_text(f"{child} have been redacted")
    await expect(page.get_by_role("button", name="Rerun")).to_have_count(0)
    await node(page, "booked", "undone").click()
    await page.get_by_role("link", name="Open the child run").click()
    await expect(page.get_by_text("Any compensations of these steps")).to_contain_text(top)
    await expect(node(page, "book", "undone")).to_be_visible()


async def test_the_steps_of_a_grandchild_show_how_their_undoing_stands(serve, visit):
    faults = [cellmesh.Transient("not yet")]

    def first_fails():
        if faults:
            raise faults.pop()

    cell = await serve(skills=[first_fails])
    steps = {"once": WORK | {"skill": "first_fails"}, "hotel": WORK | {"compensate": HELD}}
    steps["car"] = WORK | {"compensate": WORK}
    await cell.client.publish(document("inner", chain(*steps), **steps))
    # The compensations of a step's second child have its number in their paths.
    sub = {"type": "subgraph", "workflow": "inner", "retry": {"attempts": 2, "backoff": "1ms"}}
    await cell.client.publish(document("middle", deep=sub))
    nodes = {"sub": sub | {"workflow": "middle"}, "fly": WORK | {"input": {"fails": True}}}
    top = (await cell.client.start(document(edges=chain(*nodes), **nodes))).id
    await cell.step(top, "held")
    [middle] = [each.detail["run"] for each in await cell.entries(top, "child")]
    _, second = [each.detail["run"] for each in await cell.entries(middle, "child")]
    page = await visit(cell, at=f"runs/{second}")
    await expect(page.locator(".node")).to_contain_text(["completed", "undo held", "undone"])
    await page.get_by_role("link", name=top).click()
    await button(page, "Skip").click()
    await expect(dialog(page)).to_contain_text("The step is not undone")
    await button(dialog(page), "Skip").click()
    await expect(dialog(page)).to_have_count(0)
    await cell.finish(top)
    await page.go_back()
    await expect(node(page, "hotel", "not undone")).to_be_visible()
    await page.goto(await report(cell, top))
    drawn = await page.locator("text.name + text").all_text_contents()
    stays = "done, undoing failed"
    assert drawn[:4] == [stays, "failed", stays, "failed"]
    assert drawn[-3:] == ["done", stays, "done, then undone"]


async def test_a_loop_is_followed_on_a_phone_and_a_cancel_shows_what_it_undoes(cell, visit):
    book = WORK | {"input": {"gate": "book"}, "compensate": WORK | {"input": {"gate": "undo"}}}
    body = {"nodes": {"ask": WORK | {"input": {"gate": "never"}}}}
    loop = {"type": "climb", "until": "false", "max_iterations": 2, "body": body}
    run = (await cell.client.start(document(edges=chain("book", "loop"), book=book, loop=loop))).id
    phone = {"viewport": NARROW, "has_touch": True, "is_mobile": True}
    page = await visit(cell, at=f"runs/{run}", browsing=phone)
    await button(page, "Verify").tap()
    verdict = page.get_by_role("region", name="Verdict")
    await expect(verdict.locator(".badge")).to_have_text("valid so far")

    await node(page, "book").scroll_into_view_if_needed()
    box, before = await node(page, "book").bounding_box(), await page.evaluate("scrollY")
    touch = await page.context.new_cdp_session(page)
    for kind, up in (("touchStart", 0), ("touchMove", 30), ("touchMove", 90), ("touchCancel", None)):
        points = [] if up is None else [{"x": box["x"], "y": box["y"] - up}]
        await touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    async def scrolled():
        return await page.evaluate("scrollY") > before

    await until(scrolled)
    await node(page, "loop").tap()
    await expect(title(page)).to_be_in_viewport()
    await button(page, "Open its body").tap()
    await node(page, "ask", "pending").tap()
    cell.open_gate("book")
    await expect(title(page)).to_have_text("loop[1]/ask")
    await expect(node(page, "ask", "running")).to_be_visible()
    await expect(page.get_by_text("gone on since it was verified")).to_be_visible()
    await button(page, "Close the step").tap()
    await expect(node(page, "ask")).to_be_in_viewport()

    await button(page, "flow").tap()
    await button(page, "Cancel").tap()
    await button(page, "Cancel the run").tap()
    await expect(status(page)).to_have_text("cancelling")
    await expect(node(page, "book", "undoing")).to_be_visible()
    await expect(page.locator(".run-header")).to_be_focused()
    assert [each.ending for each in (await cell.client.runs()).runs] == ["cancelled"]
    cell.open_gate("undo")
    await expect(node(page, "book", "undone")).to_be_visible()
    await expect(verdict.locator(".badge")).to_have_text("complete")
    await look(page, "undone")

    await page.goto(await report(cell, run))
    await expect(page.locator("svg g", has_text="book")).to_contain_text("done, then undone")
    tables = await page.locator("table").evaluate_all("all => all.map(t => t.getBoundingClientRect().right)")
    assert len(tables) > 1 and max(tables) <= NARROW["width"]
    await look(page, "report")


async def test_a_stale_dialog_leaves_a_later_attempt_alone_and_stranded_steps_are_listed(cell, visit):
    run = (await cell.client.start(document(pay=HELD | {"input": {"until": 9}}))).id
    far = WORK | {"placement": {"topology": {"zone": "north"}}}
    stranded = (await cell.client.start(document("remote", far=far))).id
    await cell.step(run, "held")
    one, two = await asyncio.gather(visit(cell, "one", "incidents"), visit(cell, "two", f"runs/{run}"))
    await button(two, "Supply output").click()
    await two.get_by_label("Output, as JSON").fill('{"half": ')
    await two.keyboard.press("Escape")
    await button(two, "Supply output").click()
    await expect(two.get_by_label("Output, as JSON")).to_have_value('{"half": ')
    await two.keyboard.press("Escape")
    await button(two, "Skip").click()
    await button(one, "Retry").click()
    await expect(dialog(one)).to_contain_text(f"In the run {run}")
    before = await places(one)
    await button(dialog(one), "Retry").click()
    await expect(one.locator("#toast")).to_have_text("Trying pay again.")
    await expect(two.get_by_role("list", name="Waiting for")).to_contain_text("Attempt 2")
    await poll(one)
    await expect(one.get_by_role("article")).to_contain_text(["It is held again", "attempt 2"])
    assert (await places(one))[:1] == before
    await button(dialog(two), "Skip").click()
    await expect(dialog(two).get_by_role("alert")).to_contain_text("now held after attempt 2")

    async def left_meanwhile(route):
        await two.keyboard.press("Escape")
        await expect(two.locator("dialog")).to_have_count(0)
        await route.continue_()

    await two.route("**/resolve", left_meanwhile)
    await button(dialog(two), "Skip").click()
    await expect(two.locator("#toast")).to_contain_text("Nothing was done")
    assert [each.outcome for each in await cell.entries(run, "operator")] == ["retry"]

    listed = one.get_by_role("region", name="Steps that no cell can run")
    await expect(listed).to_contain_text("far0 of 1 cell fits: 1 topology")
    await look(one, "held-again")
    await one.get_by_role("link", name="Cells").click()
    await expect(listed.get_by_role("link", name="remote")).to_be_visible()
    await cell.client.cancel(stranded)
    await cell.finish(stranded)
    await poll(one)
    await expect(listed).to_have_count(0)


async def test_an_incident_says_whether_its_step_may_have_taken_effect(serve, visit):
    def pay():
        raise cellmesh.Uncertain("no answer")

    cell = await serve(skills=[pay])
    unknown = {"type": "skill", "skill": "pay", "on_crash": "hold"}
    old = await cell.finish((await cell.client.start(document("edited", step=WORK))).id)
    runs = [
        await cell.client.start(document("unknown", step=unknown)),
        await cell.client.start(document("known", step=HELD)),
        edited := await cell.client.rerun(old.id, workflow=document("edited", step=HELD)),
    ]
    for run in runs:
        await cell.step(run.id, "held")
    page = await visit(cell, at="incidents")
    await expect(page.get_by_role("article")).to_have_count(3)
    await button(page.get_by_role("article").filter(has_text="may have taken effect"), "Retry").click()
    await expect(dialog(page)).to_contain_text("no answer (the step may have taken effect")
    await look(page, "unknown-outcome")
    await button(page, "Go back").click()

    await page.goto(f"{cell.url}/#/runs/{edited.id}")
    await node(page, "step").click()
    await expect(details(page)).to_contain_text("Not run: error")
    await button(page, "Retry").click()
    await expect(dialog(page)).to_contain_text("it now calls the skill 'flaky'")
    await expect(dialog(page)).not_to_contain_text("same effect key")


async def test_runs_are_found_migrated_and_acted_on_together_and_the_admin_log_says_who(cell, visit):
    def version(**nodes):
        metadata = {"attributes": {"customer": "${{ input.customer }}"}}
        return document("order", chain(*nodes), metadata, **nodes)

    wait, client = LINK["nodes"]["ask"], cell.client
    await client.publish(version(pay=HELD | {"input": {"until": "${{ input.until }}"}}, ask=wait))
    starts = [
        client.start("order", {"customer": name, "until": tries}, label=f"Order {n}", key=f"key-{n}")
        for n, (name, tries) in enumerate([("a=b", 2), ("a=b", 1), ("a=b", 1), ("other", 1)])
    ]
    held, one, two, other = [(await each).id for each in starts]
    await asyncio.gather(cell.step(held, "held"), *(cell.step(each, "message") for each in (one, two, other)))
    await client.publish(version(ask=wait, thank=WORK))
    page = await visit(cell)
    rows = page.locator("tbody tr")

    async def find(label, text, number):
        await page.goto(f"{cell.url}/#/runs")
        await page.get_by_label(label, exact=True).fill(text)
        await page.keyboard.press("Enter")
        await expect(rows).to_have_count(number)

    async def press(*names):
        for name in names:
            await button(page, name).last.click()

    await find("Key", "key-0", 1)
    await expect(rows).to_contain_text(re.compile("held.*pay: .*not yet"))
    await find("Label contains", "DER 3", 1)
    await rows.get_by_role("link").click()
    await press("Migrate", "Dry run")
    await expect(page.get_by_role("dialog", name="Migrate to order?")).to_contain_text("'ask' waits on")
    await client.publish(version(ask=wait, praise=WORK))
    await press("Migrate the run")
    await expect(dialog(page).get_by_role("alert")).to_contain_text("published since the dry run")
    await press("Go back")
    await expect(button(page, "Migrate")).to_be_focused()
    await press("Migrate", "Dry run", "Migrate the run")
    await expect(node(page, "praise", "pending")).to_be_visible()

    await find("Attribute", "customer=a=b", 3)
    await page.get_by_label("Key", exact=True).fill("key-1")
    await expect(button(page, "Cancel")).to_have_count(0)
    await page.get_by_label("Key", exact=True).fill("")
    await press("Migrate")
    await page.get_by_label("To the workflow").select_option("order")
    await press("Dry run")
    await expect(page.get_by_role("dialog", name="Migrate 2 runs?")).to_contain_text(
        re.compile(rf"waits on.*\(2 runs\).*Refused for 1 run.*{held}")
    )
    await look(page, "bulk-migration")
    assert (await client.get(one)).migrations == 0
    await press("Migrate 2 runs", "Close", "Resolve", "Count the runs", "Resolve incidents of 1 run", "Close")
    assert [(await client.get(each)).migrations for each in (held, one, two)] == [0, 1, 1]
    await cell.step(held, "message")
    await press("Cancel")
    await expect(button(page, "Cancel 3 runs")).to_be_visible()
    late = (await client.start("order", {"customer": "a=b"})).id
    await press("Cancel 3 runs")
    await expect(page.get_by_text("Done for 3 of 3 runs.")).to_be_visible()
    assert {(await cell.finish(each)).status for each in (held, one, two)} == {"cancelled"}
    assert not any([(await client.get(each)).ended for each in (other, late)])
    await press("Close")

    await page.get_by_role("link", name="Admin log").click()
    await expect(rows.first).to_contain_text("publish")
    await look(page, "admin-log")
    await page.get_by_label("Act", exact=True).fill("Add person")
    await page.keyboard.press("Enter")
    await expect(rows).to_have_text([re.compile("add personoperator.*scopes")])


async def test_more_runs_than_a_batch_are_paused_resumed_resolved_as_counted_and_rerun(cell, visit):
    bad = {"type": "conditional", "if": "input.absent", "on_failure": "hold"}
    await cell.client.publish(document("many", bad=bad))
    page = await visit(cell, at="runs?workflow=many")
    first, *rest = [each.id for each in await asyncio.gather(*(cell.client.start("many") for _ in range(51)))]

    async def reach(status, number):
        return len((await cell.client.runs(status=status, limit=100)).runs) == number

    async def press(*names):
        for name in names:
            await button(page, name).last.click()

    await until(lambda: reach("held", 51))
    for verb in ("Pause", "Resume"):
        await press(verb, f"{verb} 51 runs")
        await expect(dialog(page)).to_contain_text("Done for 51 of 51 runs.")
        await press("Close")
    await press("Resolve")
    await dialog(page).get_by_label("Action").select_option("fail")
    await press("Count the runs")
    await expect(dialog(page)).to_contain_text("Fail, for 51 held steps.")
    await cell.client.resolve(first, "retry")
    await cell.step(first, "held")
    await press("Resolve incidents of 51 runs")
    await expect(dialog(page)).to_contain_text(re.compile(f"Done for 50 of 51.*held again.*{first}"))
    await until(lambda: reach("failed", 50))
    await page.goto(f"{cell.url}/#/runs?status=failed")
    await press("Rerun", "Count the runs", "Rerun 50 runs")
    await expect(dialog(page)).to_contain_text("Done for 50 of 50 runs.")
    assert {each.rerun_of for each in (await cell.client.runs(limit=50)).runs} == set(rest)


async def test_logs_progress_and_a_conversation_are_shown_as_they_happen(serve, visit, tmp_path):
    (skills := tmp_path / "chatty.py").write_text(CHATTY)
    more, gate = asyncio.Event(), tmp_path / "gate"
    script = asks_for("work", {"value": 90}), streams(f"Paid {MARKUP} ", more.wait, "in full.", *END)
    async with scripted(*script) as model:
        small = {"url": model.url, "prices": {"input": 1000, "output": 2000}}
        cell = await serve(skills=[skills], cell={"models": {"small": small}})
        copy = HELD | {"skill": "copy", "input": {"gate": str(gate), "text": MARKUP}}
        agent = {"type": "agent", "model": "small", "prompt": "Refund me", "skills": ["work"]}
        agent["approve"] = {"calls": ["work"], "approvers": ["operator"], "show": "DE\u202e21"}
        run = (await cell.client.start(document(copy=copy, help=agent))).id
        page = await visit(cell)
        # As from a proxy that ends a silent stream, and then from one that breaks it off.
        await page.route("**/logs?*", lambda route: route.fulfill(body="{broken\n"), times=1)
        await page.route("**/logs?*", lambda route: route.fulfill(body=""), times=1)
        await page.goto(f"{cell.url}/#/runs/{run}?step={json.dumps([['copy', None]])}")
        log = page.get_by_role("log")
        await expect(log).to_contain_text(f"stdout {MARKUP}")
        await poll(page)
        await expect(page.get_by_role("region", name="Progress")).to_contain_text('"page": 7')
        gate.touch()
        await expect(log).to_contain_text(re.compile("chatty.py.*KeyError: 'sofa'", re.DOTALL))
        await look(page, "log")

        await node(page, "help").click()
        talk = page.get_by_role("region", name="Conversation")
        await expect(talk.locator(".message")).to_have_text(["UserRefund me", 'Assistantwork({"value": 90})'])
        await expect(talk).to_contain_text("1 turn, 10 tokens in, 5 out, cost 0.02")
        await expect(talk.get_by_role("list", name="Pending calls")).to_contain_text(
            'approvalwork{ "value": 90'
        )
        await expect(log).to_be_hidden()
        await look(page, "pending-call")
        await talk.get_by_role("link", name="Go to my approvals").click()
        card = page.get_by_role("article", name="Call work")
        await expect(card).to_contain_text("Stephelp[2]/approve")
        await expect(card.locator(".shown")).to_have_text(
            "CallworkArgumentsValue90DetailsDE\u2039U+202E\u203a21"
        )
        await button(card, "Approve").click()
        await expect(card).to_contain_text("You approved this.")
        await page.go_back()
        await expect(talk.locator("[aria-busy]")).to_contain_text(f"Paid {MARKUP}")
        await expect(talk).not_to_contain_text("Pending calls")
        more.set()
        await expect(talk.locator(".message").last).to_have_text(f"AssistantPaid {MARKUP} in full.")
        await expect(talk).to_contain_text("2 turns, 20 tokens in, 10 out, cost 0.04")
        await expect(page.locator(".run-header")).to_contain_text("cost 0.04")
