"""A Chromium for each module, and real cells for each test that asks for them."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from tests.support.api import ALL
from tests.support.browser import chromium, sign_in
from tests.support.cells import mesh
from tests.support.console import WIDE, console_cell


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def new_page(browser):
    pages = []

    async def new_page(**options):
        pages.append(await browser.page(**{"viewport": WIDE} | options))
        return pages[-1]

    yield new_page
    for page in pages:
        await browser.discard(page)
    faults, browser.faults = browser.faults, []
    assert faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def cells(tmp_path):
    async with mesh(tmp_path) as cells:
        yield cells


@pytest_asyncio.fixture(loop_scope="module")
async def serve(tmp_path):
    """Starts a cell in this process. The options are those of `served`."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(console_cell(tmp_path, **options))


@pytest_asyncio.fixture(loop_scope="module")
async def cell(serve):
    return await serve()


@pytest.fixture
def visit(new_page):
    async def visit(cell, name="operator", at="", *, admin=None, browsing=None, **person):
        page = await new_page(**browsing or {})
        await sign_in(page, cell.url, admin or cell.client, name, **person or {"scopes": ALL})
        await page.goto(f"{cell.url}/#/{at}")
        return page

    return visit
