"""The addresses to which remotes post their notices."""

import re
from functools import lru_cache

import msgspec
import standardwebhooks.webhooks as standard
from aiohttp import web

from cellmesh.cell.api.limits import Limiter, read_body
from cellmesh.cell.client.errors import ClientError, Unauthenticated
from cellmesh.cell.client.remotes import NOTICE_PATH, Notice
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.remotes.sweep import Sweep
from cellmesh.cell.service.remotes import records as records
from cellmesh.coordinator.runs import clock, keys, notices
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import decode, double
from cellmesh.executors.effects.config import Rate
from cellmesh.journal.store.contract import Created, Delete, Put

PATH = NOTICE_PATH + "{inlet}"
MAX_BODY_BYTES = 2 * notices.MAX_VARIABLE_BYTES
_INLET = re.compile("[0-9a-f]{64}")
_TAKEN = "notice-taken/"
"""The posts that were taken, in order of time, for as long as their signatures could be good."""
_REMEMBERED_SECONDS = 900
_FORGOTTEN_AT_ONCE = 20


class Inlets:
    def __init__(self, storage: Storage, sweep: Sweep, settings: RemoteSettings) -> None:
        self._storage, self._store, self._keyring = storage, storage.store, storage.keyring
        self._sweep, self._settings = sweep, settings
        self._total = Limiter(Rate(calls=settings.total_notice_rate), "notices")
        self._limiter = lru_cache(1024)(lambda calls: Limiter(Rate(calls=calls), "notices"))

    async def receive(self, request: web.Request) -> web.Response:
        try:
            await self._take(request)
        except (ClientError, standard.WebhookVerificationError, ValueError, OverflowError):
            raise _refused() from None
        return web.Response(status=204)

    async def _take(self, request: web.Request) -> None:
        inlet = request.match_info["inlet"]
        self._total.take("")
        body = await read_body(request, MAX_BODY_BYTES)
        kept = await records.at(self._storage, inlet) if _INLET.fullmatch(inlet) else None
        if kept is None or kept.notice_secret is None or kept.remote.disabled:
            raise _refused()
        standard.Webhook(kept.notice_secret).verify(body, dict(request.headers), json_parse=False)
        # Only signed bytes name a post, and a sender's own retry has a new time in its body.
        sent = int(float(request.headers["webhook-timestamp"]))
        mark = f"{_TAKEN}{sent:012d}/{self._keyring.tag(keys.tag(inlet, body))}"
        if await self._store.get(mark) is not None:
            raise _refused()
        # Neither forgeries nor replays use up the remote's own allowance.
        self._limiter(kept.remote.notice_rate or self._settings.notice_rate).take(inlet)
        notice = msgspec.convert(decode(body, double), Notice)
        oldest = await self._store.range(_TAKEN, limit=_FORGOTTEN_AT_ONCE)
        cutoff = f"{_TAKEN}{clock.now() // 1000 - _REMEMBERED_SECONDS:012d}"
        stale = [Delete(item.key) for item in oldest.items if item.key < cutoff]
        if not await self._store.commit([Put(mark, b""), *stale], [Created(mark, 0)]):
            raise _refused()
        await self._sweep.hear(kept.tenant, kept.remote.name, notice.data)


def _refused() -> Unauthenticated:
    """One answer for every cause, so that a stranger learns nothing of which remotes there are."""
    return Unauthenticated("the notice is refused")
