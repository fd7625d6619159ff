"""Doing an operation on one run to all the runs that pass some filters.

Each verb says what a run still needs, so a repeat passes over the runs that are done. That alone would not
do for a rerun that fails again, or a step that is held again. So before it acts on a run, a job notes what it
is about to do there. Until the job ends, it does nothing else to that run, and leaves the run's reruns alone.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.bulk import MAX_BATCH, Batch, Bulk, Outcome, SignalAll, Verb
from cellmesh.cell.client.documents import sources_of
from cellmesh.cell.client.errors import ClientError, Conflict, Invalid, NotFound, TooLarge
from cellmesh.cell.client.migration import Migrate, Migration
from cellmesh.cell.client.operations import OPERATIONS, Request, parse
from cellmesh.cell.client.views import Run
from cellmesh.cell.service.calls import Call, handles, require
from cellmesh.cell.service.runs import driving, listing
from cellmesh.cell.service.service import handled
from cellmesh.cell.service.steps.answers import is_link
from cellmesh.coordinator.core import run as core
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import Incident, WaitRequest
from cellmesh.coordinator.runs import clock, keys, posting, rerun_index, summaries
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import Json
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.records import path_text
from cellmesh.journal.store.contract import DeletePrefix, Put

MAX_SIGNALLED = 1_000
LOADS_AT_ONCE = 16
_UNCOUNTED = "it has been held again, or has begun another wait, since it was counted: that was left alone"

Needs = dict[str, Request[Any]]
"""The requests that a run needs, by names that tell them from those that it may need later."""


async def _state(call: Call, run: Summary) -> core.Run:
    return (await posting.load_state(call.storage, run.id)).run


async def _cancel(call: Call, run: Summary, request: q.Cancel) -> Needs:
    state = await _state(call, run)
    return {"": request} if state.verdict is None or state.paused else {}


async def _pause(call: Call, run: Summary, request: q.Pause) -> Needs:
    return {} if (await _state(call, run)).paused else {"": request}


async def _resume(call: Call, run: Summary, request: q.Release) -> Needs:
    """A run that is held as a whole, as after a restore, is for an operator to name."""
    return {"": request} if not run.hold and (await _state(call, run)).paused else {}


async def _rerun(call: Call, run: Summary, request: q.Rerun) -> Needs:
    possible = run.status.final and run.parent is None and not run.mock
    return {"": request} if possible and await rerun_index.latest(call.storage.store, run) == run.id else {}


async def _migrate(call: Call, run: Summary, request: Migrate) -> Needs:
    target = await driving.workflow_of(call, request)
    return {} if (await _state(call, run)).workflow.digest == target.digest else {"": request}


async def _resolve(call: Call, run: Summary, request: q.Resolve) -> Needs:
    held = (each for each in (await _state(call, run)).requests() if isinstance(each, Incident))
    return {
        keys.tag(each.path, each.id): replace(request, node=path_text(each.path), incident=each.id)
        for each in held
        if request.node in (None, path_text(each.path), each.path[-1][0])
        and request.attempt in (None, each.attempt)
    }


async def _signal(call: Call, run: Summary, request: q.Signal) -> Needs:
    waits = [
        (each.path, each.id)
        for each in (await _state(call, run)).requests()
        if isinstance(each, WaitRequest)
        and is_link(each)
        and request.node in (None, path_text(each.path), each.path[-1][0])
    ]
    return {keys.tag(waits): request} if waits else {}


class _Rule(NamedTuple):
    needs: Callable[[Call, Summary, Any], Awaitable[Needs]]
    live: bool = True
    """It is only for runs that have not ended."""
    inherited: bool = False
    """A run passes it on to its children. One that got it first would look to its parent like a failure."""


_RULES = {
    Verb.CANCEL: _Rule(_cancel, inherited=True),
    Verb.PAUSE: _Rule(_pause, inherited=True),
    Verb.RESUME: _Rule(_resume, inherited=True),
    Verb.RERUN: _Rule(_rerun, live=False),
    Verb.MIGRATE: _Rule(_migrate),
    Verb.RESOLVE: _Rule(_resolve),
    Verb.SIGNAL: _Rule(_signal),
}


class _Job:
    def __init__(self, call: Call, request: Bulk, id: str | None = None) -> None:
        operation = OPERATIONS[request.verb]
        require(call.caller, operation.scope, operation.name)
        if not (filters := request.filters()):
            raise Invalid("give a filter. `live` stands for every run that has not ended")
        given = {} if request.arguments is None else request.arguments
        if not isinstance(given, dict):
            raise Invalid("arguments must be a map", "arguments")
        for name in ("run", "key", "again", "incident"):
            if given.get(name):
                raise Invalid(f"{name} is for one run, and cannot go with filters", name)
        self._template = parse(operation.request, {**given, "run": first_id_at(0)})
        self._call, self._request = replace(call, scope=operation.scope), request
        self._rule, self._loads = _RULES[Verb(request.verb)], asyncio.Semaphore(LOADS_AT_ONCE)
        # Times are left out, since `--since 2h` means other times when it is repeated.
        same = {name: value for name, value in filters.items() if name not in ("since", "until")}
        text = msgspec.json.encode((request.verb, self._template, same, id), order="sorted")
        caller = None if call.caller is None else call.caller.name
        self._notes = f"{keys.JOBS}{call.storage.keyring.tag(keys.tag(call.tenant, caller, text))}/"

    async def load_document(self) -> None:
        """So that it is read once, and a wrong one is one mistake and not one for each run."""
        new = self._template
        if isinstance(new, Migrate) or (
            isinstance(new, q.Rerun) and (new.workflow or new.sources or new.document)
        ):
            workflow = await driving.workflow_of(self._call, new)
            if new.document is not None:
                sources = sources_of(self._call.definitions.keep(workflow))
                self._template = replace(new, document=None, sources=sources)

    async def select(self) -> Batch:
        request, listed = self._request, dict[str, Outcome]()
        among = (
            q.ListRuns(status=Status.HELD)
            if request.verb == Verb.RESOLVE
            else q.ListRuns(**request.filters())
        )
        limit = q.MAX_PAGE if request.dry_run else MAX_BATCH

        async def is_listed(run: Summary) -> bool:
            if needs := await self._needs(run):
                listed[run.id] = Outcome(run.id, needs=tuple(needs))
            elif request.dry_run and await self._noted(run.id) is not None:
                listed[run.id] = Outcome(run.id, done=True)
            return run.id in listed

        among = replace(among, live=among.live or self._rule.live, limit=limit, cursor=request.cursor)
        found, cursor = await listing.page(self._call, among, is_listed)
        return Batch([listed[run.id] for run in found], cursor)

    async def perform(self, runs: list[str]) -> list[Outcome]:
        """All are looked at before any is changed, or a child could take its parent for done."""
        counted, changed = self._request.counted or {}, set[str]()

        async def look(run: str) -> Needs:
            found = await summaries.read(self._call.storage.store, run)
            needs = {} if found is None else await self._needs(found[0])
            # A run that cannot be loaded has one need, with no name, and the operation says what is wrong.
            if uncounted := needs.keys() - {"", *counted.get(run, needs)}:
                changed.add(run)
            return {name: each for name, each in needs.items() if name not in uncounted}

        needs = await asyncio.gather(*map(look, runs))
        notes = [
            Put(self._notes + run, msgspec.json.encode((clock.now(), list(each))))
            for run, each in zip(runs, needs, strict=True)
            if each and await self._noted(run) is None
        ]
        if notes:
            await self._call.storage.store.commit(notes)
        return [
            replace(each, error=each.error or _UNCOUNTED) if each.run in changed else each
            for each in await asyncio.gather(*map(self._do, runs, needs))
        ]

    async def has_begun(self) -> bool:
        return bool((await self._call.storage.store.range(self._notes, limit=1)).items)

    async def end(self) -> None:
        await self._call.storage.store.commit([DeletePrefix(self._notes)])

    async def _noted(self, run: str) -> list[str] | None:
        item = await self._call.storage.store.get(self._notes + run)
        return None if item is None else msgspec.json.decode(item.value, type=tuple[int, list[str]])[1]

    async def _needs(self, run: Summary) -> Needs:
        if not (needs := await self._own_needs(run)):
            return {}
        if self._rule.inherited and any(
            [await self._own_needs(each) async for each in listing.ancestors(self._call, run)]
        ):
            return {}
        if self._request.verb == Verb.RERUN and run.rerun_of and await self._noted(run.rerun_of) is not None:
            return {}
        noted = await self._noted(run.id)
        return {name: each for name, each in needs.items() if noted is None or name in noted}

    async def _own_needs(self, run: Summary) -> Needs:
        call, request = self._call, replace(self._template, run=run.id)
        fits = listing.family_fits if self._request.verb == Verb.RESOLVE else listing.fits
        if not call.owns(run) or (self._rule.live and run.status.final):
            return {}
        if not await fits(call, self._request, run):
            return {}
        try:
            async with self._loads:
                return await self._rule.needs(call, run, request)
        except (Damaged, Malformed, Locked):
            return {"": request}  # The operation says what is wrong, or does without the run's state.

    async def _do(self, run: str, needs: Needs) -> Outcome:
        answers, error, field = [], None, None
        for request in needs.values():
            try:
                async with self._loads:
                    answer = await handled(self._call, request)
                if isinstance(answer, Migration) and answer.refusals:
                    raise Conflict("\n".join(answer.refusals), "workflow")
                answers.append(_brief(answer))
            except (ClientError, DocumentError) as refusal:
                error, field = str(refusal), refusal.field if isinstance(refusal, ClientError) else None
        return Outcome(run, bool(answers), tuple(filter(None, answers)), error, field)


def _brief(answer: object) -> Json:
    return (
        {"run": answer.id, "status": answer.status.value}
        if isinstance(answer, Run)
        else msgspec.to_builtins(answer)
    )


@handles
async def bulk(call: Call, request: Bulk) -> Batch:
    job = _Job(call, request)
    await job.load_document()
    if request.runs is not None:
        if request.dry_run or request.cursor:
            raise Invalid("`runs` goes with neither `dry_run` nor `cursor`", "runs")
        runs, cursor = list(dict.fromkeys(request.runs)), None
    else:
        batch = await job.select()
        if request.dry_run:
            return batch
        runs, cursor = [each.run for each in batch.outcomes], batch.cursor
    outcomes = await job.perform(runs)
    if cursor is None and not request.keep_open:
        await job.end()
    return Batch(outcomes, cursor)


@handles
async def signal_all(call: Call, request: SignalAll) -> list[Outcome]:
    """The job of a signal with an id stays open, until retention takes its notes."""
    live = q.ListRuns(correlation=request.correlation, live=True, limit=MAX_SIGNALLED)
    runs: list[str] = []
    while True:
        found, cursor = await listing.page(call, live)
        runs += [each.id for each in found]
        if len(runs) > MAX_SIGNALLED:
            raise TooLarge(
                f"more than {MAX_SIGNALLED:,} live runs have this correlation: signal them in bulk",
                "correlation",
            )
        if cursor is None:
            break
        live = replace(live, cursor=cursor)
    given = {name: getattr(request, name) for name in ("message", "node", "outcome", "context")}
    job = _Job(
        call,
        Bulk(verb=Verb.SIGNAL, arguments=given, correlation=request.correlation),
        request.id or os.urandom(12).hex(),
    )
    repeated = await job.has_begun()
    outcomes = [
        each
        for first in range(0, len(runs), MAX_BATCH)
        for each in await job.perform(runs[first : first + MAX_BATCH])
    ]
    errors = [each.error for each in outcomes if each.error]
    taken = repeated or any(each.done for each in outcomes)
    if request.id is None or not taken:
        await job.end()
    if taken:
        return outcomes
    if not runs:
        raise NotFound(
            "no live run has this correlation: `cellmesh runs --live` lists the runs", "correlation"
        )
    raise Conflict(errors[0] if errors else "no live run with this correlation waits for this signal")
