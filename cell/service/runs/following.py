"""Following a run: its entries and, if they are asked for, the replies of its models and its children's.

A reply comes from the store piece by piece while it is written, and the rest of it from the journal. So a
follower that is late or slow misses nothing, and one that comes after an erasure gets nothing.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Misplaced, NotFound
from cellmesh.cell.client.replies import Piece
from cellmesh.cell.client.views import Entry, Event
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs.producers import Put, produced
from cellmesh.cell.service.runs.reading import Reading, Seen, brief
from cellmesh.coordinator.runs import attempt_logs, keys, reply_pieces
from cellmesh.coordinator.runs.reply_pieces import Place
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.replies import Reply
from cellmesh.journal.encoding import SALT_SIZE, digest
from cellmesh.journal.records import Kind, Path, path_text
from cellmesh.journal.store.contract import Item


@handles
async def follow(call: Call, request: q.Follow) -> AsyncGenerator[Event, None]:
    reading = Reading(call, await call.summary(request.run))

    async def events() -> AsyncGenerator[Event, None]:
        if request.replies:
            follower = _Follower(call, request.run, (), request.after)
            async with aclosing(produced(partial(follower.follow, reading))) as mixed:
                async for event in mixed:
                    yield event
        else:
            async with aclosing(reading.followed(request.after)) as entries:
                async for seen in entries:
                    yield Event(entry=seen.entry)
        yield Event(run=await brief(call, await call.summary(request.run)))

    return events()


def child_in(entry: Entry) -> str | None:
    """The local child that the entry starts. A remote one has no digest."""
    detail = (entry.detail if entry.kind is Kind.CHILD else None) or {}
    return detail.get("run") if "digest" in detail else None


class _Turn(Struct):
    """An attempt that is under way."""

    path: Path
    attempt: int
    reply: str
    began: int
    """The `seq` of its intent."""
    given: int = 0
    """How much of its text."""


class _Follower:
    """Of one run. It reads the journal from the start, to learn what was under way at `after`."""

    def __init__(self, call: Call, run: str, above: Path, after: int) -> None:
        self._call, self._run, self._above, self._after = call, run, above, after
        self._caught_up = after < 0
        self._turns: dict[Path, _Turn] = {}
        self._by_reply: dict[str, _Turn] = {}
        self._stored: dict[Place, Item] = {}
        self._in_order = asyncio.Lock()
        self._unfollowed: dict[str, Path] = {}
        self._children: dict[str, asyncio.Task[None]] = {}

    async def follow(self, reading: Reading, put: Put[Event]) -> None:
        async with asyncio.TaskGroup() as group, aclosing(reading.followed(-1)) as entries:
            watching = group.create_task(self._watch(put))
            async for seen in entries:
                entry = seen.entry
                if entry.kind is Kind.CHILD_ENDED:
                    await self._finish_child((entry.detail or {}).get("run", ""))
                elif child := child_in(entry):
                    self._unfollowed[child] = (*self._above, *entry.path)
                async with self._in_order:
                    if events := self._events(seen):
                        await put(events)
                while self._caught_up and self._unfollowed:
                    child, path = self._unfollowed.popitem()
                    self._children[child] = group.create_task(self._follow_child(child, path, put))
            for child in list(self._children):
                await self._finish_child(child)
            watching.cancel()

    async def _watch(self, put: Put[Event]) -> None:
        async with aclosing(self._call.storage.store.watch(attempt_logs.pieces(self._run))) as watch:
            async for changes in watch:
                if changes.whole:
                    self._stored.clear()
                for key, item in changes.items.items():
                    if item is None:
                        self._stored.pop(reply_pieces.place_of(key), None)
                    else:
                        self._stored[reply_pieces.place_of(key)] = item
                async with self._in_order:
                    if self._caught_up and (events := self._new_pieces()):
                        await put(events)

    async def _follow_child(self, child: str, path: Path, put: Put[Event]) -> None:
        """Its parent journals it before making it. One that this cell may not serve is left out."""
        async with aclosing(self._call.storage.store.watch(keys.summary(child))) as watch:
            async for changes in watch:
                if changes.items.get(keys.summary(child)):
                    break
        with suppress(NotFound, Misplaced):
            reading = Reading(self._call, await self._call.summary(child))
            await _Follower(self._call, child, path, -1).follow(reading, put)

    async def _finish_child(self, child: str) -> None:
        self._unfollowed.pop(child, None)
        if (task := self._children.pop(child, None)) is not None:
            if await self._call.storage.store.get(keys.summary(child)) is None:
                task.cancel()
            await asyncio.wait([task])

    def _events(self, seen: Seen) -> list[Event]:
        entry, events = seen.entry, []
        begins = entry.kind is Kind.INTENT and len(entry.path) > 1 and entry.path[-1][0] == EffectKind.MODEL
        if begins:
            reply = reply_pieces.reply_id(digest(seen.body))
            self._turns[entry.path] = self._by_reply[reply] = _Turn(
                entry.path, entry.attempt or 0, reply, entry.seq
            )
        elif entry.kind in (Kind.COMPLETED, Kind.FAILED) and (turn := self._turns.pop(entry.path, None)):
            del self._by_reply[turn.reply]
            events += self._last_piece(turn, seen) if entry.seq > self._after else []
        if entry.seq > self._after and not self._above:
            events.append(Event(entry=entry))
        was_behind, self._caught_up = not self._caught_up, entry.seq >= self._after
        return events + self._new_pieces() if self._caught_up and (begins or was_behind) else events

    def _new_pieces(self) -> list[Event]:
        events = []
        for turn in filter(None, [self._by_reply.get(place.reply) for place in self._stored]):
            texts, offset = [], turn.given
            while item := self._stored.pop(Place(turn.reply, turn.given), None):
                texts.append(reply_pieces.text_of(self._call.storage, item))
                turn.given += len(texts[-1])
            if texts:
                events.append(self._piece(replace(turn, given=offset), "".join(texts)))
        return events

    def _last_piece(self, turn: _Turn, seen: Seen) -> list[Event]:
        """A node of a body may be named as a turn is, so a sign that this is one is needed."""
        if seen.entry.kind is Kind.FAILED:
            is_turn = turn.given or turn.began <= self._after or "usage" in (seen.entry.detail or {})
            return [self._piece(turn, "", "failed")] if is_turn else []
        try:
            text = msgspec.json.decode((seen.payload or b"")[SALT_SIZE:], type=Reply).text
        except msgspec.DecodeError:  # Or it is erased.
            return []
        return [self._piece(turn, text[turn.given :], "completed")]

    def _piece(self, turn: _Turn, text: str, ended: Literal["completed", "failed"] | None = None) -> Event:
        piece = Piece(
            run=self._run,
            node=path_text((*self._above, *turn.path)),
            attempt=turn.attempt,
            reply=turn.reply,
            offset=turn.given,
            text=text,
            ended=ended,
        )
        return Event(piece=piece)
