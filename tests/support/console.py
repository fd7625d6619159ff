"""Finding things on the console's pages. Set CONSOLE_SCREENSHOTS to a folder, and `look` keeps pictures."""

import asyncio
import json
import os
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import expect

import cellmesh
from tests.support.api import served
from tests.support.runs import Bench

WIDE, NARROW = {"width": 1360, "height": 820}, {"width": 390, "height": 800}
MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"
WORK = {"type": "skill", "skill": "work"}
HELD = {"type": "skill", "skill": "flaky", "on_failure": "hold"}


@asynccontextmanager
async def console_cell(folder, skills=(), **options):
    """A `Bench` with a `url`, on a cell in this process. `done` has the value of each `work` that ended."""
    gates, done = defaultdict(asyncio.Event), []

    async def work(gate=None, value=None, fails=False):
        if gate:
            await gates[gate].wait()
        if fails:
            raise cellmesh.Rejected(f"no good: {value}")
        done.append(value)
        return value

    def flaky(until=2):
        if cellmesh.context().attempt < until:
            raise cellmesh.Transient("not yet")

    async with served(folder, console=True, skills=[work, flaky, *skills], **options) as site:
        cell = Bench(folder, site.local())
        cell.url, cell.storage, cell.done = site.url, site.storage, done
        cell.open_gate = lambda name: gates[name].set()
        yield cell


async def poll(page):
    """Without waiting out the pause between two."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def node(page, name, state=""):
    return page.locator(f".node[aria-label^={json.dumps(f'{name}, {state}')}]")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def status(page):
    return page.locator("h1 + .badge")


def details(page):
    return page.get_by_role("complementary", name="Details")


async def look(page, name):
    """Nothing may stick out of a narrow screen."""
    folder, before = os.environ.get("CONSOLE_SCREENSHOTS"), page.viewport_size
    for size in (WIDE, NARROW) if folder else (NARROW,):
        await page.set_viewport_size(size)
        assert await page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        for scheme in ("dark", "light") if folder else ():
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=Path(folder, f"{name}-{size['width']}-{scheme}.png"), full_page=True)
    await page.set_viewport_size(before)


async def tab_to(page, target):
    await expect(target).to_be_visible()
    for _ in range(60):
        if await target.evaluate("element => element === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


async def places(page):
    return [await card.bounding_box() for card in await page.get_by_role("article").all()]


async def middle(target):
    box = await target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
