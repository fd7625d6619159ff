"""Reading the logs and files of a run."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.attachments import GetLogs, LogLine, ReadFile
from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.views import Entry
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import following, reading
from cellmesh.cell.service.runs.producers import Put, produced
from cellmesh.cell.service.runs.views import moment
from cellmesh.coordinator.runs import attempt_logs, files, summaries
from cellmesh.coordinator.runs.attempt_logs import AttemptLog
from cellmesh.journal.records import Path, path_text
from cellmesh.journal.redaction import step_names

CHILD_SECONDS = 0.5
"""How often a follower looks for a child that its parent is about to start."""


@handles
async def read_file(call: Call, request: ReadFile) -> bytes:
    call.may_serve(await call.summary(request.run))
    held = await files.is_held(call.storage, request.run, files.name_of(request.file))
    if not held or (data := await files.read_part(call.storage, request.file, request.part)) is None:
        what = f"part {request.part} of the file" if held else "file"
        remote = "" if held else ", or be a remote child's, which only that mesh serves"
        raise NotFound(
            f"the run {request.run} has no {what} {request.file}: it may have been redacted{remote}"
        )
    return data


@handles
async def logs(call: Call, request: GetLogs) -> AsyncGenerator[LogLine, None]:
    call.may_serve(await call.summary(request.run))
    reader = _Reader(call, request)
    children = None if request.follow else await reader.family(request.run, ())
    if children is not None and not reader.found_node:
        raise NotFound(
            f"no step {request.node!r} has begun in the run {request.run}: `cellmesh show` lists its steps"
        )
    return produced(reader.follow) if children is None else reader.stored(children)


class _Reader:
    """Gives each line once, however often its log is read."""

    def __init__(self, call: Call, request: GetLogs) -> None:
        self._call, self._request = call, request
        self._given: dict[str, int] = {}
        """For each log, the number of its next line."""
        self.found_node = request.node is None

    async def family(self, run: str, above: Path) -> list[tuple[str, Path]]:
        """The run and its children at any depth, each with the path of the step that started it."""
        found = [(run, above)]
        async for entry in await reading.journal(self._call, q.GetJournal(run)):
            if (child := self._child_in(entry, above)) and await self._may_read(child):
                found += await self.family(child, (*above, *entry.path))
        return found

    async def stored(self, family: Sequence[tuple[str, Path]]) -> AsyncGenerator[LogLine, None]:
        storage = self._call.storage
        found = [
            (run, above, log) for run, above in family for log in await attempt_logs.read_logs(storage, run)
        ]
        for run, above, log in sorted(found, key=lambda each: each[2].began):
            for line in await self._new_lines(run, above, log):
                yield line

    async def follow(self, put: Put[LogLine]) -> None:
        await self._follow(self._request.run, (), put)

    async def _follow(self, run: str, above: Path, put: Put[LogLine]) -> None:
        ended = asyncio.Event()

        async def follow_child(child: str, path: Path) -> None:
            while not await summaries.read(self._call.storage.store, child) and not ended.is_set():
                await asyncio.sleep(CHILD_SECONDS)
            if await self._may_read(child):
                await self._follow(child, path, put)

        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch(run, above, put))
            async with aclosing(await following.follow(self._call, q.Follow(run))) as events:
                async for event in events:
                    if event.entry and (child := self._child_in(event.entry, above)):
                        group.create_task(follow_child(child, (*above, *event.entry.path)))
            ended.set()
            watching.cancel()
        for log in await attempt_logs.read_logs(self._call.storage, run):
            await self._offer(run, above, log, put)

    async def _watch(self, run: str, above: Path, put: Put[LogLine]) -> None:
        async with aclosing(self._call.storage.store.watch(attempt_logs.prefix(run))) as watch:
            async for changes in watch:
                logs = (
                    attempt_logs.log_in(self._call.storage, run, item)
                    for item in changes.items.values()
                    if item is not None
                )
                for log in sorted(filter(None, logs), key=lambda log: log.began):
                    await self._offer(run, above, log, put)

    async def _offer(self, run: str, above: Path, log: AttemptLog, put: Put[LogLine]) -> None:
        """Lines count as given only once they are queued, since a watch may be cancelled in between."""
        before = self._given.get(log.id, 0)
        try:
            if lines := await self._new_lines(run, above, log):
                await put(lines)
        except asyncio.CancelledError:
            self._given[log.id] = before
            raise

    async def _new_lines(self, run: str, above: Path, log: AttemptLog) -> list[LogLine]:
        path, number = (*above, *log.path), self._given.get(log.id, 0)
        if number >= log.count or not self._is_chosen(path):
            return []
        lines = []
        for line in await attempt_logs.read_lines(self._call.storage, run, log):
            if line.number >= number:
                shown = LogLine(
                    run=run,
                    node=path_text(path),
                    attempt=log.attempt,
                    cell=log.cell,
                    time=moment(line.time),
                    source=line.source,
                    text=line.text,
                )
                if gap := line.number - number:
                    lines.append(replace(shown, source="cellmesh", text=f"lines left out: {gap:,}"))
                lines.append(shown)
                number = line.number + 1
        self._given[log.id] = number
        return lines

    def _is_chosen(self, path: Path) -> bool:
        return self._request.node is None or self._request.node in step_names(path)

    def _child_in(self, entry: Entry, above: Path) -> str | None:
        self.found_node = self.found_node or self._is_chosen((*above, *entry.path))
        return following.child_in(entry)

    async def _may_read(self, child: str) -> bool:
        """A child may not have been made. Raises `Misplaced`."""
        try:
            self._call.may_serve(await self._call.summary(child))
        except NotFound:
            return False
        return True
