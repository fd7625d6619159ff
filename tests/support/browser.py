"""A real Chromium, the one on PATH, driven by Playwright. It can reach nothing but loopback.

async with chromium() as browser:
    page = await browser.page(color_scheme="dark")      # with cookies of its own
    await sign_in(page, site.url, site.local(), "clerk", roles=["finance"], scopes=["read"])

On leaving, the test fails if a page threw an error or broke its Content-Security-Policy.
"""

import asyncio
from contextlib import asynccontextmanager, suppress

from playwright.async_api import async_playwright, expect

from tests.support.needs import program

PATIENCE_MS = 60_000
CLOSE_SECONDS = 5
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
)


class Browser:
    def __init__(self, launched):
        self._launched = launched
        self.faults = []

    async def page(self, **options):
        """The options are those of Playwright's `new_context`."""
        context = await self._launched.new_context(**options)
        context.set_default_timeout(PATIENCE_MS)
        page = await context.new_page()
        page.on("pageerror", self._threw)
        page.on("console", self._heard)
        return page

    async def discard(self, page):
        """Closing may never return for a page that is amid a navigation. That one goes with the browser."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await page.context.close()
        page.remove_listener("pageerror", self._threw)
        page.remove_listener("console", self._heard)

    def _threw(self, error):
        self.faults.append(str(error))

    def _heard(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)


@asynccontextmanager
async def chromium():
    path = program("chromium", "run .ci/servers")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        browser = Browser(launched)
        try:
            yield browser
        finally:
            await launched.close()
    assert browser.faults == []


async def sign_in(page, url, admin, name, **person):
    """Add a person through the client `admin`, and sign them in with a one-time link."""
    await admin.save_person(name, **person)
    await page.goto(url + (await admin.sign_in_link(name)).path)
    await page.get_by_role("button", name="Sign in").click()
    await page.wait_for_url(lambda address: "/signin" not in address)
