"""Finding things on the console's pages. Set CONSOLE_SCREENSHOTS to a folder, and `look` keeps pictures."""

import json
import os
from pathlib import Path

from playwright.async_api import expect

WIDE, NARROW = {"width": 1360, "height": 820}, {"width": 390, "height": 800}
MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"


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
    folder = os.environ.get("CONSOLE_SCREENSHOTS")
    for size, scheme in ((WIDE, "light"), (WIDE, "dark"), (NARROW, "light"), (NARROW, "dark")):
        if folder or (size, scheme) == (NARROW, "light"):
            await page.set_viewport_size(size)
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        if folder:
            await page.screenshot(path=Path(folder, f"{name}-{size['width']}-{scheme}.png"), full_page=True)
    await page.set_viewport_size(WIDE)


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
