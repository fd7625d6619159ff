"""Pages of runs, from the indexes that `summaries` keeps."""

import asyncio
import unicodedata
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.views import Page, StepState
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import reading, views
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import attributes, keys, summaries
from cellmesh.coordinator.runs.summaries import By, Summary, backwards
from cellmesh.dsl.model import case_text
from cellmesh.executors.human_approval import initiators
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store import contract
from cellmesh.journal.store.contract import Store, StoreError

MAX_EXAMINED = 2_000
"""Runs that one page looks at. Only a search or several filters can reach it. The page is then short."""
_TROUBLED = (Status.HELD, Status.FAILED, Status.REFUSED, Status.CANCELLED)
_LIVE = tuple(status for status in Status if not status.final)
_LAST = "~"
"""Sorts after every character of a run's id."""


Test = Callable[[Summary], Awaitable[bool]]


@handles
async def runs(call: Call, request: q.ListRuns) -> Page:
    found, cursor = await page(call, request)
    listed = await asyncio.gather(*(views.run_view(call, summary) for summary in found))
    for at, summary in enumerate(found if request.errors else ()):
        if summary.status in _TROUBLED:
            with suppress(Malformed, StoreError):  # One damaged run must not hide the others.
                listed[at] = await reading.in_full(call, summary)
    return Page(listed, cursor)


@handles
async def incidents(call: Call, request: q.ListIncidents) -> Page:
    among = q.ListRuns(status=Status.HELD, limit=request.limit, cursor=request.cursor)
    found, cursor = await page(call, among, partial(family_fits, call, request))
    held = [await reading.whole(call, summary) for summary in found]
    return Page(
        [
            replace(run, steps=tuple(step for step in run.steps if step.state is StepState.HELD))
            for run in held
        ],
        cursor,
    )


async def page(call: Call, request: q.ListRuns, test: Test | None = None) -> tuple[list[Summary], str | None]:
    """The runs that pass the filters and then the test, and the cursor."""

    async def passing(run: str) -> Summary | None:
        read = await summaries.read(call.storage.store, run)
        passes = read and await fits(call, request, read[0]) and (test is None or await test(read[0]))
        return read[0] if read and passes else None

    found: list[Summary] = []
    examined, last = 0, None
    async for batch in _candidates(call, request):
        for run, summary in zip(batch, await asyncio.gather(*map(passing, batch)), strict=True):
            if examined >= MAX_EXAMINED or (summary is not None and len(found) == request.limit):
                return found, last
            if summary is not None:
                found.append(summary)
            examined, last = examined + 1, run
    return found, None


async def fits(call: Call, request: q.Filtered[Any], run: Summary) -> bool:
    if not (
        call.sees(run)
        and not (request.live and run.status.final)
        and request.status in (None, run.status)
        and request.workflow in (None, run.workflow)
        and (request.since is None or run.id >= _first_id(request.since))
        and (request.until is None or run.id < _first_id(request.until))
        and all(not set(run.keyed_indexes).isdisjoint(each) for each in _keyed_indexes(call, request))
        and not (request.attributes and call.withheld(run))
        and (request.initiator is None or request.initiator in initiators(*call.people(run)))
        and (
            request.key is None
            or run.start_key
            == keys.start_key(call.storage.keyring, run.tenant, run.caller, run.workflow, request.key)
        )
    ):
        return False
    return not request.search or _folded(request.search) in _folded((await call.labels(run)).label or "")


async def family_fits(call: Call, request: q.Filtered[Any], run: Summary) -> bool:
    """Whether it does, or a run above it."""
    return await fits(call, request, run) or any(
        [await fits(call, request, each) async for each in ancestors(call, run)]
    )


async def ancestors(call: Call, run: Summary) -> AsyncIterator[Summary]:
    while run.parent is not None and (read := await summaries.read(call.storage.store, run.parent)):
        yield (run := read[0])


async def _candidates(call: Call, request: q.ListRuns) -> AsyncIterator[list[str]]:
    """The partitions of one index, merged, newest first. A run's id begins with the time of its start."""
    size = request.limit + 1
    before = min(request.cursor or _LAST, _first_id(request.until) if request.until else _LAST)
    oldest = _first_id(request.since) if request.since else ""
    position = "" if before == _LAST else backwards(before)
    while True:
        pages = await _pages(call, request, position, size)
        known = min((page.items[-1].key.rpartition("/")[2] for page in pages if page.more), default=_LAST)
        seen = sorted({item.key.rpartition("/")[2] for page in pages for item in page.items})
        names = [name for name in seen if name <= known][:size]
        yield (batch := [run for run in map(backwards, names) if run >= oldest])
        if len(batch) < len(names) or (known == _LAST and len(names) == len(seen)):
            return
        position, size = names[-1], min(4 * size, q.MAX_PAGE)


async def _pages(call: Call, request: q.ListRuns, after: str, limit: int) -> list[contract.Page]:
    only_live = request.live or request.status in _LIVE
    store = call.storage.store.hot if only_live else call.storage.store
    if (indexes := _indexes(call, request)) is not None:
        parts = [each + part for each in indexes for part in await _partitions(call, store, request, each)]
        return await asyncio.gather(*(store.range(part, after=part + after, limit=limit) for part in parts))
    # A run moves between these, so they are read at one revision. Its partition and tenant never change.
    indexes = [summaries.index(call.tenant, By.STATUS, status) for status in _LIVE]
    parts = await _partitions(call, store, request, summaries.index(call.tenant, By.TENANT, call.tenant))
    reads = (store.snapshot([each + part for each in indexes], after=after, limit=limit) for part in parts)
    return [page for pages in await asyncio.gather(*reads) for page in pages]


def _indexes(call: Call, request: q.ListRuns) -> list[str] | None:
    """Of the filter that is likely to leave the fewest runs. None if that is `live`."""
    tenant = call.tenant
    if call.personal and call.person is not None:
        return [summaries.index(tenant, By.INITIATOR, call.person.name)]
    if request.key is not None:
        return [
            summaries.key_index(call.storage.keyring, tenant, request.key),
            summaries.unknown_keys(tenant),
        ]
    if keyed := _keyed_indexes(call, request):
        return keyed[0]
    if request.initiator is not None:
        return [summaries.index(tenant, By.INITIATOR, request.initiator)]
    if request.status is not None and not (request.status == Status.COMPLETED and request.workflow):
        return [summaries.index(tenant, By.STATUS, request.status)]
    if request.live:
        return None
    if request.workflow is not None:
        return [summaries.index(tenant, By.WORKFLOW, request.workflow)]
    return [summaries.index(tenant, By.TENANT, tenant)]


def _keyed_indexes(call: Call, request: q.Filtered[Any]) -> list[list[str]]:
    """For each label and attribute that is asked for, its index at every level that this process can read."""
    keyring = call.storage.keyring
    asked = [(By.CORRELATION, request.correlation), (By.LABEL, request.label)]
    asked += [attributes.term(name, case_text(value)) for name, value in (request.attributes or {}).items()]
    return [
        [
            summaries.keyed_index(keyring, level, call.tenant, by, value)
            for level in keyring.held or keyring.names
        ]
        for by, value in asked
        if value is not None
    ]


async def _partitions(call: Call, store: Store, request: q.ListRuns, index: str) -> list[str]:
    if (
        call.caller is None
        or call.visitor
        or call.audits
        or (call.person is not None and call.person.name == request.initiator)
    ):
        return await _all_partitions(store, index)
    return [summaries.partition(None), summaries.partition(call.caller.name)]


async def _all_partitions(store: Store, index: str) -> list[str]:
    found: list[str] = []
    after = None
    while items := (await store.range(index, after=after, limit=1)).items:
        found.append(items[0].key.split("/")[-2] + "/")
        after = index + found[-1] + _LAST
    return found


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _first_id(moment: datetime) -> str:
    return first_id_at(round(moment.timestamp() * 1000))
