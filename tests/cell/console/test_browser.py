"""The console in a real Chromium, on real cells."""

import asyncio
import json
import re
import runpy

import pytest
from playwright.async_api import expect

from cellmesh.cell.runtime import recovery
from tests.support.api import ALL, QUICK, document
from tests.support.cli import Cli
from tests.support.console import (
    HELD,
    MARKUP,
    NARROW,
    WIDE,
    WORK,
    button,
    details,
    look,
    middle,
    node,
    poll,
    status,
    tab_to,
)
from tests.support.graphs import layers
from tests.support.needs import ROOT
from tests.support.people import signed_in
from tests.support.runs import until, write

ORDER = """
metadata: {name: order, output: "${{ nodes.ship }}"}
nodes:
  reserve: {type: skill, skill: work, input: {gate: reserve, value: {items: 2, total: 940}}}
  pack:
    type: parallel
    over: "['lamp', 'desk']"
    body:
      nodes:
        wrap: {type: skill, skill: work, input: {value: "${{ item }}"}}
  large: {type: conditional, if: nodes.reserve.total > 500}
  sign_off:
    type: human_approval
    approvers: [role:finance]
    two_person: true
    timeout: 2d
    title: Ship order A-7
  invoice: {type: subgraph, workflow: ./invoice.yaml}
  cleared: {type: join, strategy: any}
  ship: {type: skill, skill: flaky, on_failure: hold}
edges:
  - {from: reserve, to: pack}
  - {from: reserve, to: large}
  - {from: pack, to: invoice}
  - {from: large, to: sign_off, case: true}
  - {from: large, to: cleared, case: false}
  - {from: sign_off, to: cleared}
  - {from: cleared, to: ship}
  - {from: invoice, to: ship}
"""

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_run_is_watched_approved_by_two_people_repaired_and_verified(serve, visit):
    cell = await serve(cell={"name": "east"})
    write(cell.folder, "nodes: {send: {type: skill, skill: work}}", "invoice")
    run = await cell.start(ORDER, {"order": "A-7"}, label="A-7", anonymous=True)
    page = await visit(cell)
    await page.get_by_role("link", name="order").click()
    await expect(node(page, "reserve", "running")).to_be_visible()
    await expect(node(page, "ship", "pending")).to_be_visible()
    cell.open_gate("reserve")
    await expect(node(page, "invoice", "completed")).to_be_visible()
    await expect(page.get_by_role("list", name="Waiting for")).to_contain_text("2 of role:finance")
    await node(page, "reserve", "completed").click()
    await expect(details(page)).to_contain_text('"total": 940')
    await look(page, "run")

    for name in ("treasurer", "controller"):
        async with signed_in(cell.url, cell.client, name, roles=["finance"]) as person:
            assert (await person.call("POST", f"/v1/runs/{run}/votes", vote="approved"))[0] == 204
    await node(page, "sign_off", "completed").click()
    await expect(details(page)).to_contain_text("controller approved (proof: presence)")

    await expect(node(page, "ship", "held")).to_be_visible()
    await page.set_viewport_size(NARROW)
    await page.reload()
    above, below = [await node(page, name).bounding_box() for name in ("cleared", "ship")]
    assert above["y"] + above["height"] < below["y"]
    await look(page, "held")
    await page.set_viewport_size(WIDE)
    await page.get_by_role("link", name="Incidents").click()
    await expect(page.get_by_role("article")).to_contain_text("not yet")
    await button(page, "Supply output").click()
    dialog = page.get_by_role("dialog")
    await dialog.get_by_label("Output").fill("{parcel")
    await button(dialog, "Supply output").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("not JSON")
    await look(page, "incidents")
    await dialog.get_by_label("Output").fill('{"parcel": 12345678901234567.89}')
    await button(dialog, "Supply output").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("more digits than a double holds")
    await dialog.get_by_label("Output").fill('{"parcel": 9007199254740993}')
    await button(dialog, "Supply output").click()
    await expect(page.get_by_text("No run needs an operator.")).to_be_visible()
    assert (await cell.finish(run)).output == {"parcel": 9007199254740993}

    await page.go_back()
    await button(page, "Verify").click()
    verdict = page.get_by_role("region", name="Verdict")
    await expect(verdict.locator(".badge")).to_have_text("complete")
    await expect(verdict).to_contain_text("in 2 runs")
    await node(page, "pack").click()
    await button(page, "Open its body").click()
    await page.get_by_label("Pass or item").select_option("1")
    await node(page, "wrap", "completed").click()
    await expect(details(page)).to_contain_text('"desk"')
    await look(page, "body")
    await button(page, "order").click()
    await node(page, "invoice").click()
    await page.get_by_role("link", name="Open the child run").click()
    await expect(node(page, "send", "completed")).to_be_visible()


async def test_a_takeover_the_ladder_and_the_cells_are_shown(cells, visit):
    pair = await cells.several(["east", "west"])
    far = WORK | {"placement": {"topology": {"zone": "north"}}}
    flow = document(edges=[{"from": "slow", "to": "far"}], slow=WORK | {"input": {"gate": "go"}}, far=far)
    run = (await cells.client.start(flow)).id
    await cells.effect()
    first = await cells.coordinator(run)
    [other] = [cell for cell in pair if cell is not first]
    page = await visit(other, at="cells", admin=cells.client)
    await expect(page.get_by_role("article", name=first.name)).to_contain_text("1 run")
    await look(page, "cells")
    await page.goto(f"{other.url}/#/runs/{run}?view=timeline")
    await button(page, "slow: running").click()
    await expect(details(page)).to_contain_text(re.compile("Ranked (east, west|west, east)"))
    first.kill()
    await expect(page.get_by_role("region", name=other.name)).to_contain_text(f"took over from {first.name}")
    cells.open_gate("go")
    waits = page.get_by_role("list", name="Waiting for")
    await expect(waits).to_contain_text("0 of 1 cell fits: 1 topology")
    await button(waits, "far").click()
    await page.get_by_text("Where it would run now").click()
    await expect(details(page)).to_contain_text(f"has zone={other.name}, needs north")
    await look(page, "timeline")
    await button(page, "Journal").click()
    await page.get_by_label("Node, kind or cell").fill("seal")
    await expect(page.get_by_text("0 entries")).to_be_visible()
    await page.get_by_label("Node, kind or cell").fill("takeover")
    await expect(page.get_by_role("row").nth(1)).to_contain_text(other.name)
    await page.get_by_label("Node, kind or cell").fill("")
    await look(page, "journal")
    other.kill()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await other.spawn().ready()
    await cells.client.cancel(run)
    await poll(page)
    await expect(status(page)).to_have_text("cancelled")
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_runs_are_filtered_paged_paused_cancelled_and_rerun(serve, visit):
    cell = await serve(clearance="public")
    run = (await cell.client.start(document("slow", one=WORK | {"input": {"gate": "go"}}), label="old")).id
    await asyncio.gather(*(cell.client.start(QUICK) for _ in range(26)))
    page = await visit(cell)
    await expect(page.locator("tbody tr")).to_have_count(25)
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator("tbody tr")).to_have_count(2)
    await look(page, "runs")
    await page.get_by_text("More filters").click()
    await page.get_by_label("Whole label").fill("old")
    await page.get_by_label("Status").select_option(label="Not ended")
    await page.get_by_label("Since").fill("2020-01-01T00:00")
    await button(page, "Filter").click()
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="slow").click()
    await button(page, "Pause").click()
    await page.mouse.move(*await middle(button(page, "Resume")))
    await page.evaluate("addEventListener('click', (event) => (window.pressed = event.target.textContent))")
    await page.mouse.down(click_count=2)  # The second click of a double click.
    await page.mouse.up(click_count=2)
    assert await page.evaluate("window.pressed") is None
    await expect(status(page)).to_have_text("paused")
    await button(page, "Resume").click()
    await expect(status(page)).to_have_text("running")
    await button(page, "Cancel").click()
    await button(page, "Cancel the run").click()
    await expect(status(page)).to_have_text("cancelled")
    cell.open_gate("go")
    await node(page, "one").click()
    await button(page, "Rerun from here").click()
    await button(page, "Start the rerun").click()
    await expect(status(page)).to_have_text("completed")
    await page.get_by_role("link", name=run).first.click()
    [first] = (await cell.client.get(run)).reruns
    await expect(page.get_by_role("link", name=first)).to_be_visible()
    await button(page, "Rerun").click()
    await expect(page.get_by_role("dialog")).to_contain_text(f"rerun already, as {first}")
    await button(page, "Rerun a second time").click()
    await expect(status(page)).to_have_text("held")  # The cancelled step may have taken effect.

    secret = document(metadata={"placement": {"clearance": "secret"}}, one=WORK)
    await page.goto(f"{cell.url}/#/runs/{(await cell.client.start(secret, 'private')).id}")
    await expect(page.get_by_text("Payloads are withheld")).to_be_visible()
    await expect(button(page, "Verify")).to_be_hidden()
    await look(page, "withheld")

    reader = await visit(cell, "reader", f"runs/{run}", scopes=["read"])
    await expect(reader.locator(".run-header button")).to_have_text(["Verify"])
    await expect(reader.get_by_role("link", name="Cells")).to_be_hidden()
    await reader.goto(f"{cell.url}/#/cells")
    await expect(reader.get_by_role("alert")).to_contain_text("`admin`")
    await reader.context.clear_cookies()
    await reader.get_by_role("link", name="Incidents").click()
    await expect(reader).to_have_url(f"{cell.url}/signin?next=%2F%23%2Fincidents")
    await reader.wait_for_load_state()


async def test_a_restored_run_is_opened_by_its_id_and_released_after_a_warning(cells, serve, visit):
    run = (await cells.client.start(document(one=HELD))).id
    await recovery.recover(cells.storage, print)
    page = await visit(await serve())
    await page.get_by_label("Run id").fill(f" {run} ")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("restored from a backup")).to_be_visible()
    await expect(page.get_by_role("list", name="Waiting for")).to_have_count(0)
    await button(page, "Release").click()
    await expect(page.get_by_role("dialog")).to_contain_text("run again")
    await look(page, "restored")
    assert (await cells.client.get(run)).error == recovery.RESTORED
    await button(page, "Release the run").click()
    await node(page, "one", "held").click()
    await expect(details(page).locator("pre").last).to_have_text(re.compile("^[^{]*not yet"))


async def test_release_frees_the_children_too_and_leaves_a_pause(cells, serve, visit, tmp_path):
    write(tmp_path, "nodes: {hear: {type: inbox, agent: desk}}", "child")
    first = await cells.add("a")
    parent = await cells.start("nodes: {ask: {type: subgraph, workflow: child.yaml}}")

    async def children(status):
        return [run.id for run in (await cells.client.runs(status=status)).runs if run.parent]

    (child,) = await until(lambda: children("waiting"))
    await cells.client.pause(parent)
    first.kill()
    assert set((await recovery.recover(cells.storage, print)).held) == {parent, child}
    page = await visit(await serve(), at=f"runs/{parent}")
    await button(page, "Release").click()
    await button(page, "Release the run").click()
    await expect(status(page)).to_have_text("paused")
    assert await children("held") == []
    await button(page, "Resume").click()
    await cells.client.send("desk", "go")
    await expect(status(page)).to_have_text("completed")


async def test_a_keyboard_is_enough(cell, visit):
    form = {"type": "object", "properties": {"note": {"type": "string"}}}
    ask = {"type": "human_approval", "approvers": ["operator"], "form": form}
    run = (await cell.client.start(document(edges=[{"from": "ask", "to": "pay"}], ask=ask, pay=HELD))).id
    page = await visit(cell)
    keys = page.keyboard

    async def press(target):
        await tab_to(page, target)
        await keys.press("Enter")

    await page.get_by_role("link", name="flow", exact=True).press("Enter")
    await press(page.get_by_role("link", name="Go to my approvals"))
    await tab_to(page, page.get_by_label("Note"))
    await keys.type("fine\n, and Enter did not vote")
    await press(button(page, "Approve"))
    await cell.step(run, "held")
    await page.get_by_role("link", name="Incidents").press("Enter")
    await press(button(page, "Retry"))
    await keys.press("Escape")
    await expect(button(page, "Retry")).to_be_focused()
    await keys.press("Enter")
    await press(button(page.get_by_role("dialog"), "Retry"))
    await expect(page.get_by_role("article")).to_be_focused()
    await expect(page.get_by_role("article")).to_contain_text("You chose: Retry.")
    await cell.finish(run)
    await press(page.get_by_role("link", name=run))
    await press(node(page, "ask"))
    await expect(details(page)).to_contain_text("fine, and Enter did not vote")
    await keys.press("ArrowRight")
    await keys.press("Enter")
    await expect(details(page)).to_contain_text("Attempt 2")
    await button(page, "Close the step").press("Enter")
    await expect(node(page, "pay")).to_be_focused()
    await keys.press("Enter")
    await button(page, "Timeline").press("Enter")
    await tab_to(page, button(page, "pay: failed"))
    await keys.press("ArrowUp")
    await keys.press("Enter")
    await expect(details(page).get_by_role("heading", level=2)).to_have_text("ask")
    await expect(button(page, "ask: completed")).to_be_focused()
    await button(page, "Verify").press("Enter")
    await expect(page.get_by_role("region", name="Verdict")).to_contain_text("Every signature holds")


async def test_markup_in_any_text_stays_text(serve, visit):
    cell = await serve(cell={"topology": {"zone": MARKUP}})
    fields = {
        MARKUP: {"enum": [MARKUP], "description": MARKUP},
        "__proto__": {"type": "string", "default": "x"},
    }
    texts = {"title": MARKUP, "description": MARKUP, "show": {MARKUP: MARKUP}}
    nodes = {
        MARKUP: {"type": "human_approval", "approvers": [MARKUP], "form": {"properties": fields}, **texts},
        "__proto__": WORK | {"input": {"value": MARKUP}, "description": MARKUP},
        "constructor": HELD,
        f"{MARKUP}{'long' * 20}": HELD,
    }
    edges = [{"from": "__proto__", "to": "constructor", "when": f"{json.dumps(MARKUP)} != ''"}]
    flow = document(edges=edges, **nodes)
    run = (await cell.client.start(flow, MARKUP, label=MARKUP, correlation=MARKUP)).id
    await cell.step(run, "held")
    page = await visit(cell, MARKUP, browsing={"viewport": NARROW}, scopes=ALL)
    step = json.dumps([["__proto__", None]])
    for at, part in (
        (f"runs?label={MARKUP}".replace("&", "%26"), "tbody"),
        (f"runs/{run}?step={step}", ".step-history"),
        (f"runs/{run}?step={MARKUP}", ".canvas"),
        (f"runs/{run}?view=timeline", ".timeline"),
        (f"runs/{run}?view=journal", "tbody"),
        ("incidents", "article h3 >> text=long"),
        ("cells", ".cards"),
        ("admin-log", "tbody"),
        ("approvals", "form"),
    ):
        await page.goto(f"{cell.url}/#/{at}")
        await expect(page.locator(f"main {part}")).to_contain_text(MARKUP.partition('"')[0])
        assert await page.locator("b, img[src=x]").count() == 0
        await look(page, "markup-" + re.sub(r"\W", "", part))
    await expect(page.locator("#person")).to_have_text(MARKUP)
    await page.get_by_role("combobox").select_option(label=MARKUP)
    await button(page, "Approve").click()
    await expect(page.locator("#toast")).to_have_text(f"You approved: {MARKUP}")
    await until(lambda: cell.entries(run, "vote"))
    [vote] = [each for each in await cell.client.payloads(run, MARKUP) if each.kind == "vote"]
    assert json.loads(vote.text)["answers"] == {MARKUP: MARKUP, "__proto__": "x"}


async def test_a_graph_of_2122_tasks_is_panned_zoomed_and_searched(cells, visit):
    example = ROOT / "examples/task_graph"
    tasks = layers(600, 1200, 18, 300, 3, 1)
    flow = runpy.run_path(example / "convert.py")["convert"](tasks)
    cell = await cells.add("east", skills=example / "skills.py")
    page, started = await asyncio.gather(visit(cell, admin=cells.client), cells.client.start(flow))
    run = started.id
    async with page.expect_worker():
        await page.goto(f"{cell.url}/#/runs/{run}")
    await expect(page.locator(".legend button")).to_have_text(["2,122 completed"])
    await expect(page.locator(".node")).to_have_count(2122)
    last = tasks["tasks"][-1]["id"]
    await page.get_by_label("Find a node").fill(last)
    await page.keyboard.press("Enter")
    await expect(details(page)).to_contain_text('"seconds"')
    await expect(node(page, last)).to_be_in_viewport(ratio=1)
    before = await node(page, last).bounding_box()
    assert before["height"] > 40
    await expect(node(page, last).locator(".caption")).to_be_visible()
    assert await page.locator(".node.readable").count() < 200
    x, y = before["x"], before["y"] - 30
    await page.mouse.move(x, y)
    await page.mouse.down()
    await page.mouse.move(x - 120, y + 40, steps=3)
    await page.mouse.up()
    after = await node(page, last).bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((-120, 40), abs=2)
    await page.mouse.wheel(0, 200)

    async def smaller():
        return (await node(page, last).bounding_box())["height"] < 0.7 * before["height"]

    await until(smaller)
    parent = tasks["tasks"][-1]["parents"][0]
    await details(page).get_by_text("Follows 3 nodes").click()
    await button(details(page), parent).click()
    await expect(node(page, parent)).to_be_in_viewport(ratio=1)
    await button(page, "Timeline").click()
    await button(page, "Later").click()
    await expect(page.get_by_text("101 to 200 of 2,122 attempts")).to_be_visible()


async def test_dev_prints_a_link_that_signs_you_in(tmp_path, new_page):
    with Cli(tmp_path).spawn("dev", "--cells", "1", "--port", "0") as dev:
        dev.wait_for("The mesh is ready")
        page = await new_page()
        await page.goto(re.search(r"http\S+code=\S+", dev.stdout)[0])
        await button(page, "Sign in").click()
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        await page.get_by_role("link", name="Cells").click()
        await expect(page.get_by_role("article", name="cell-1")).to_contain_text("ready")
