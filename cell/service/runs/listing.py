"""Pages of runs, from the indexes that `summaries` keeps."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime

from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.views import Page, StepState
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import reading, views
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.summaries import By, Summary, backwards
from cellmesh.executors.human_approval import initiators
from cellmesh.journal.store.contract import Store

MAX_EXAMINED = 2_000
"""Runs that one page looks at. Only several filters at once can reach it, and the page is then short."""
_LAST = "~"
"""Sorts after every character of a run's id."""


@handles
async def runs(call: Call, request: q.ListRuns) -> Page:
    found, cursor = await _page(call, request)
    return Page(await asyncio.gather(*(views.run_view(call, summary) for summary in found)), cursor)


@handles
async def incidents(call: Call, request: q.ListIncidents) -> Page:
    found, cursor = await _page(
        call, q.ListRuns(status=Status.HELD, limit=request.limit, cursor=request.cursor)
    )
    held = [await reading.whole(call, summary) for summary in found]
    return Page(
        [
            replace(run, steps=tuple(step for step in run.steps if step.state is StepState.HELD))
            for run in held
        ],
        cursor,
    )


async def _page(call: Call, request: q.ListRuns) -> tuple[list[Summary], str | None]:
    found: list[Summary] = []
    examined, last = 0, None
    async for run, summary in _candidates(call, request):
        fits = summary is not None and _fits(call, request, summary)
        if examined >= MAX_EXAMINED or (fits and len(found) == request.limit):
            return found, last
        if fits and summary is not None:
            found.append(summary)
        examined, last = examined + 1, run
    return found, None


async def _candidates(call: Call, request: q.ListRuns) -> AsyncIterator[tuple[str, Summary | None]]:
    """The partitions of one index, merged, newest first. A run's id begins with the time of its start."""
    store, size = call.storage.store, request.limit + 1
    partitions = [
        part for index in _indexes(call, request) for part in await _partitions(call, request, index)
    ]
    before = min(request.cursor or _LAST, _first_id(request.until) if request.until else _LAST)
    oldest = _first_id(request.since) if request.since else ""
    position = "" if before == _LAST else backwards(before)
    while partitions:
        pages = await asyncio.gather(
            *(store.range(part, after=part + position, limit=size) for part in partitions)
        )
        known = min((page.items[-1].key.rpartition("/")[2] for page in pages if page.more), default=_LAST)
        seen = sorted({item.key.rpartition("/")[2] for page in pages for item in page.items})
        names = [name for name in seen if name <= known][:size]
        batch = [run for run in map(backwards, names) if run >= oldest]
        for run, read in zip(
            batch, await asyncio.gather(*(summaries.read(store, run) for run in batch)), strict=True
        ):
            yield run, None if read is None else read[0]
        if len(batch) < len(names) or (known == _LAST and len(names) == len(seen)):
            return
        position, size = names[-1], min(4 * size, q.MAX_PAGE)


def _indexes(call: Call, request: q.ListRuns) -> list[str]:
    """Of the filter that is likely to leave the fewest runs."""
    tenant = call.tenant
    if call.personal and call.person is not None:
        return [summaries.index(tenant, By.INITIATOR, call.person.name)]
    if by_labels := _label_indexes(call, request):
        return by_labels[0]
    if request.initiator is not None:
        return [summaries.index(tenant, By.INITIATOR, request.initiator)]
    if request.status is not None and not (request.status == Status.COMPLETED and request.workflow):
        return [summaries.index(tenant, By.STATUS, request.status)]
    if request.live:
        return [summaries.index(tenant, By.STATUS, status) for status in Status if not status.final]
    if request.workflow is not None:
        return [summaries.index(tenant, By.WORKFLOW, request.workflow)]
    return [summaries.index(tenant, By.TENANT, tenant)]


def _label_indexes(call: Call, request: q.ListRuns) -> list[list[str]]:
    """For each label that is asked for, its index at every level that this process can read."""
    keyring = call.storage.keyring
    return [
        [
            summaries.keyed_index(keyring, level, call.tenant, by, value)
            for level in keyring.held or keyring.names
        ]
        for by in (By.CORRELATION, By.LABEL)
        if (value := getattr(request, by)) is not None
    ]


async def _partitions(call: Call, request: q.ListRuns, index: str) -> list[str]:
    if (
        call.caller is None
        or call.visitor
        or (call.person is not None and call.person.name == request.initiator)
    ):
        return await _all_partitions(call.storage.store, index)
    return [index + summaries.partition(None), index + summaries.partition(call.caller.name)]


async def _all_partitions(store: Store, index: str) -> list[str]:
    found: list[str] = []
    while items := (await store.range(index, after=found[-1] + _LAST if found else None, limit=1)).items:
        found.append(items[0].key.rpartition("/")[0] + "/")
    return found


def _fits(call: Call, request: q.ListRuns, run: Summary) -> bool:
    return (
        call.sees(run)
        and not (request.live and run.status.final)
        and request.status in (None, run.status)
        and request.workflow in (None, run.workflow)
        and all(not set(run.indexes).isdisjoint(indexes) for indexes in _label_indexes(call, request))
        and (request.initiator is None or request.initiator in initiators(*call.people(run)))
    )


def _first_id(moment: datetime) -> str:
    return first_id_at(round(moment.timestamp() * 1000))
