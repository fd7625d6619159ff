"""A person at the mesh's pages, without a browser."""

import html
import re
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from tests.support.api import document
from tests.support.runs import until

RETURN = "http://127.0.0.1:9/back?shop=1"
"""Announced, and never visited."""


def approval(name="refund", approvers=("role:finance",), **settings):
    return document(name, ask={"type": "human_approval", "approvers": list(approvers), **settings})


async def asked(client, count=1):
    """The approvals of whoever the client acts for, once there are this many."""

    async def listed():
        found = (await client.approvals()).approvals
        return [found] if len(found) == count else None

    return (await until(listed))[0]


class Visit:
    def __init__(self, http):
        self.http = http
        self.csrf = None

    async def call(self, method, path, **fields):
        given = {"params" if method in ("GET", "DELETE") else "json": fields}
        async with self.http.request(method, path, headers={"Cellmesh-CSRF": self.csrf}, **given) as answer:
            return answer.status, await answer.json() if answer.content_type.endswith("json") else None

    async def submit(self, address, **pressed):
        """The first form of a page."""
        page = await (await self.http.get(address)).text()
        action, form = re.search('<form method="post" action="(.*?)">(.*?)</form>', page, re.S).groups()
        hidden = re.findall('type="hidden" name="(.*?)" value="(.*?)"', form)
        fields = {name: html.unescape(value) for name, value in hidden}
        return await self.http.post(action, data=fields | pressed)

    async def consent(self, client="shop", state="s", answer="allow"):
        """Gives the address that a browser would be sent to."""
        page = await self.submit(URL("/presence").with_query(client_id=client, state=state), answer=answer)
        return URL(page.headers["Refresh"].removeprefix("0; url="))

    async def code(self, client="shop"):
        return (await self.consent(client)).query["code"]


@asynccontextmanager
async def signed_in(url, admin, name, **person):
    await admin.save_person(name, **person)
    async with aiohttp.ClientSession(url, cookie_jar=aiohttp.CookieJar(unsafe=True)) as http:
        visit = Visit(http)
        await visit.submit((await admin.sign_in_link(name)).path, next="/account")
        visit.csrf = (await (await http.get("/v1/me")).json())["csrf"]
        yield visit
