"""Sending the queued notices. Each caller's queue has a task of its own, so a dead caller delays no other."""

import asyncio
from contextlib import aclosing, suppress
from datetime import UTC, datetime

import aiohttp
import msgspec
from msgspec.structs import replace
from standardwebhooks.webhooks import Webhook

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.remotes import Notice, checked_address
from cellmesh.cell.remotes.gateway import authority
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.service.remotes import partners
from cellmesh.coordinator.runs import clock, keys, notices, summaries
from cellmesh.coordinator.runs.background import turn
from cellmesh.coordinator.runs.notices import Queued
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.executors.effects.proxies import BadProxy, proxy_for
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Write, scan

MAX_QUEUES = 1000
"""Worked at once by one cell."""
POST_SECONDS = 10
LOOK_SECONDS = 5.0
"""A watch triggers most sends. A scan at this interval finds the queues that a dead cell held."""


async def keep_delivering(storage: Storage, session: CellSession, *, settings: RemoteSettings) -> None:
    connector = aiohttp.TCPConnector(limit=MAX_QUEUES)
    timeout = aiohttp.ClientTimeout(total=POST_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=timeout
    ) as http:
        await _NoticeSender(storage, session, settings, http).work()


class _NoticeSender:
    def __init__(
        self, storage: Storage, session: CellSession, settings: RemoteSettings, http: aiohttp.ClientSession
    ) -> None:
        self._storage = storage
        self._store, self._session, self._settings, self._http = storage.store, session, settings, http
        self._keyring, self._rung = storage.keyring, asyncio.Event()
        self._authority = authority(settings)
        self._queues: dict[str, asyncio.Event] = {}

    async def work(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._listen())
            while True:
                self._rung.clear()
                for queue in await retrying(self._filled):
                    if queue in self._queues:
                        self._queues[queue].set()
                    elif len(self._queues) < MAX_QUEUES:
                        self._queues[queue] = asyncio.Event()
                        group.create_task(self._work_off(queue))
                await _until(self._rung, LOOK_SECONDS)

    async def _listen(self) -> None:
        async with aclosing(self._store.watch(notices.TRIGGER)) as watch:
            async for _ in watch:
                self._rung.set()

    async def _filled(self) -> list[str]:
        """One read for each queue, however long it is."""
        queues: list[str] = []
        after = None
        while items := (await self._store.range(notices.QUEUES, after=after, limit=1)).items:
            queues.append(items[0].key.rpartition("/")[0] + "/")
            after = queues[-1] + "~"
        return queues

    async def _work_off(self, queue: str) -> None:
        changed = self._queues[queue]
        while True:
            changed.clear()
            await retrying(lambda: self._take_turn(queue))
            if not changed.is_set():
                del self._queues[queue]
                return

    async def _take_turn(self, queue: str) -> None:
        changed = self._queues[queue]
        async with turn(self._store, queue, self._session.lease) as ours:
            while ours is not None:
                changed.clear()
                dues = [due async for item in scan(self._store, queue) if (due := await self._see_to(item))]
                if not dues:
                    return
                await _until(changed, min((min(dues) - clock.now()) / 1000, LOOK_SECONDS))

    async def _see_to(self, item: Item) -> int | None:
        """Gives the time of its next try, if it is to have one."""
        queued = Queued.read(self._keyring, item)
        if queued.due > clock.now():
            return queued.due
        found = await summaries.read(self._store, queued.standing.run)
        listener = await partners.listener(self._storage, queued.tenant, queued.caller)
        writes: list[Write] = [Delete(item.key)]
        due = None
        if (
            found
            and listener
            and (cause := await self._post(queued, self._session.fits(found[0]), *listener))
        ):
            tries = queued.tries + 1
            if tries < self._settings.notice_tries:
                due = clock.now() + round(self._settings.notice_seconds * 1000 * 2**queued.tries)
                writes = [
                    replace(queued, tries=tries, due=due).write(self._keyring, found[0].level, item.key)
                ]
            else:
                remark = f"notice {queued.standing.sequence} was given up after {tries} tries: {cause}"
                writes.append(Put(keys.undelivered(queued.standing.run), remark.encode()))
        # A newer notice of the run may have taken its place, and then stays.
        await self._store.commit(writes, [Modified(item.key, item.modified)])
        return due

    async def _post(self, queued: Queued, fits: bool, url: str, secret: str) -> str | None:
        """Gives the cause of a failure. A cell that may not serve the run's payloads sends none."""
        standing, now = queued.standing, datetime.now(UTC)
        kind = "run.ended" if standing.status.final else "run.changed"
        body = msgspec.json.encode(Notice(kind, now, standing if fits else replace(standing, variables=None)))
        name = f"{standing.run}-{standing.sequence}"
        headers = {
            "Content-Type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(name, now, body.decode()),
        }
        try:
            address = checked_address(url, "the notice address", self._settings.plain_hosts)
            proxy, tls = proxy_for(address, https_only=True), self._authority.latest() or True
            async with self._http.post(
                address, data=body, headers=headers, allow_redirects=False, proxy=proxy, ssl=tls
            ) as answer:
                return None if 200 <= answer.status < 300 else f"the caller answers {answer.status}"
        except (Invalid, BadProxy) as error:
            return str(error)
        except aiohttp.ClientConnectorCertificateError:
            return "the caller's certificate is not trusted: check its name and dates, and `remotes.ca`"
        except (aiohttp.ClientError, TimeoutError):
            return "the caller does not answer"


async def _until(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()
