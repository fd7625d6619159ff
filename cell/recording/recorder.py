"""Keeping what attempts tell their cell. An attempt that tells it nothing has no recording, and no cost."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, assert_never

from msgspec.structs import replace

from cellmesh.cell.recording.echo import Echo
from cellmesh.cell.recording.log_buffer import LogBuffer, Masker
from cellmesh.cell.recording.reply_writer import ReplyWriter, ReplyWriters
from cellmesh.cell.recording.transfers import Transfers
from cellmesh.cell.worker import members
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import attempt_logs, clock, keys, summaries
from cellmesh.coordinator.runs.attempt_logs import INLINE_BYTES, AttemptLog, Beat, Line, compressed
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.coordinator.runs.files import FileError
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.dsl.model import ERROR
from cellmesh.dsl.values import Json, decode, encode
from cellmesh.executors.effects.secrets import find, mask
from cellmesh.executors.file_references import MARK
from cellmesh.executors.machine import EffectKind, Fault, Result
from cellmesh.executors.ports import FolderUsed, Heartbeat, Note, Output, Rejected, ReplyText, Transient, Used
from cellmesh.executors.usage import Spent
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.store.blobs import FULL
from cellmesh.journal.store.contract import Created, StoreError, Unavailable

FIRST_WRITE_SECONDS = 0.1
"""A step that ends within this time is written once."""
WRITE_SECONDS = 1.0
STORE_BYTES_PER_SECOND = 2048
"""etcd keeps every old value until it is compacted, so a large record is rewritten less often."""
FINISH_SECONDS = 5.0
"""How long the end of an attempt waits for its log."""
CLOSE_SECONDS = 1.0
SWEEP_SECONDS = 60.0
SCRATCH = "scratch"
ON_DISK = "/var/tmp"
SMALL_LOG = 64
"""More lines than this are masked and compressed on a thread."""

T = TypeVar("T")

log = logging.getLogger("cellmesh")


class Recorder:
    """One for each lease session."""

    def __init__(
        self,
        storage: Storage,
        cell: str,
        lease: int,
        joined: int,
        home: Path,
        secrets: Mapping[str, str],
        echo: bool,
    ) -> None:
        """With `echo`, what skills print is also written to this process's own streams."""
        self.storage, self.cell, self.secrets = storage, cell, secrets
        self.masker, self.fence = Masker(secrets), Created(members.key(lease), joined)
        self.echoes, self.replies = echo, ReplyWriters(storage, self.fence, secrets, self.masker.margin)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._base = _scratch_base(home)
        self._mesh = f"cellmesh-{keys.tag(storage.trust.mesh, str(home.absolute()))[:8]}-"
        self._lease, self._prefix = lease, f"{self._base}/{self._mesh}{lease}-"

    def learn_secrets(self) -> None:
        """The map that it was given has changed."""
        self.masker.learn(self.secrets)
        self.replies.learn_secrets(self.masker.margin)

    def scratch(self, job: Job) -> str:
        return self._prefix + job.intent[:8].hex()

    def must_prepare(self, job: Job) -> bool:
        return (job.attempt > 1 or MARK in job.arguments) and job.effect.kind is EffectKind.SKILL

    async def keep_sweeping(self) -> None:
        """Remove the folders that killed cells have left."""

        async def sweep() -> None:
            for lease, folder in self._folders():
                if await self.storage.store.get(members.key(lease)) is None:
                    await _remove(folder)

        await repeatedly("removing the folders of lost attempts", SWEEP_SECONDS, sweep)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Attempts that have just been stopped get a moment to store their last heartbeats."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_SECONDS)
        while self._tasks:  # The end of one may begin another.
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        for lease, folder in self._folders():
            if lease == self._lease:
                await _remove(folder)

    def _folders(self) -> list[tuple[int, Path]]:
        """Those of this home's attempts, each with the lease of its cell."""
        found = ((each.name.split("-")[2], each) for each in self._base.glob(f"{self._mesh}*-*"))
        return [(int(lease), folder) for lease, folder in found if lease.isdecimal()]


class Recording:
    """Of one attempt. Every method is called on the cell's loop."""

    def __init__(self, recorder: Recorder, job: Job) -> None:
        self._recorder, self._storage, self._job = recorder, recorder.storage, job
        self._buffer = LogBuffer(recorder.masker.margin)
        self._echo = Echo(recorder.masker) if recorder.echoes else None
        self._key, self._written = os.urandom(KEY_SIZE), 0
        """How many lines the buffer had when the log was last written."""
        self._beat: Beat | None = None
        self._stored_beat: Beat | None = None
        self._folder: Path | None = None
        self._writer: asyncio.Task[None] | None = None
        self._ending = asyncio.Event()
        self._reply: ReplyWriter | None = None
        self._streamer: asyncio.Task[None] | None = None
        self.spent: Spent | None = None

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    async def prepare(self) -> bytes | Result:
        """Fetch the files in the arguments, and give the last heartbeat. Raises `Rejected` or `Transient`.

        A full disk is no fault of the step, so that gives a result after which it is placed again.
        """
        job = self._job
        try:
            if MARK in job.arguments:
                await (await self._transfers()).fetch(decode(job.arguments))
            if job.attempt > 1:
                beat = await retrying(lambda: attempt_logs.read_beat(self._storage, job.run, job.path))
                self._beat = self._stored_beat = beat
        except FileError as error:
            raise Rejected(str(error)) from None
        except (StoreError, Malformed, OSError) as error:
            text = f"the cell {self._recorder.cell} could not prepare the step: {error}"
            if isinstance(error, OSError) and error.errno in FULL:
                return Result(None, ERROR, Fault.UNSTARTED, text)
            raise Transient(text) from None
        return (self._beat and self._beat.details) or b"null"

    def note(self, note: Note) -> None:
        if self._ending.is_set():
            return
        match note:
            case Output():
                if self._echo is not None:
                    self._echo.write(note)
                if note.source != "handler":
                    self._buffer.write(note.source, note.text)
            case Heartbeat():
                details = note.details or (self._beat.details if self._beat else None)
                self._beat = Beat(self._job.attempt, clock.now(), details)
            case FolderUsed():
                self._folder = Path(self._recorder.scratch(self._job))
            case ReplyText():
                self._streamed().add(note.text)
            case Used():
                self.spent = note.spent
                if self._job.attempt > 1:  # A cell that was killed may have left pieces.
                    self._streamed()
            case _:
                assert_never(note)
        self._write_soon()

    async def store_files(self, result: Result) -> Result:
        """The result as it may be journalled: each new file in it is durable, and named by its hash."""
        arguments = decode(self._job.arguments) if MARK in self._job.arguments else None
        try:
            await (await self._transfers()).store(result.output, arguments)
        except (FileError, StoreError, OSError) as error:
            text = f"the skill {self._job.effect.name!r} returned a file that cannot be kept: {error}"
            return Result(None, ERROR, Fault.UNUSABLE, mask(text, self._recorder.secrets))
        return result

    def finish(self, completed: bool) -> asyncio.Task[None]:
        """Write what is left, so that whoever sees the attempt's end finds its log and its heartbeat."""
        self._buffer.end_lines()
        if self._echo is not None:
            self._echo.end_lines()
        if completed:
            self._beat = None
        self._ending.set()
        self._write_soon()
        return self._recorder.spawn(self._finish())

    async def _finish(self) -> None:
        if writers := [task for task in (self._writer, self._streamer) if task is not None]:
            await asyncio.wait(writers, timeout=FINISH_SECONDS)
            for task in writers:
                task.cancel()
        if self._folder is not None:
            await _remove(self._folder)

    def _streamed(self) -> ReplyWriter:
        if self._reply is None:
            self._reply = ReplyWriter(self._recorder.replies, self._job, self._ending)
            self._streamer = self._recorder.spawn(self._reply.keep_writing())
        return self._reply

    async def _transfers(self) -> Transfers:
        job = self._job
        self._folder = Path(self._recorder.scratch(job))
        found = await retrying(lambda: summaries.read(self._storage.store, job.run))
        root = found and found[0].root
        return Transfers(self._storage, job.tenant, {job.run, root or job.run}, self._folder)

    def _has_news(self) -> bool:
        return self._written != self._buffer.count or self._beat is not self._stored_beat

    def _write_soon(self) -> None:
        if (self._writer is None or self._writer.done()) and self._has_news():
            self._writer = self._recorder.spawn(self._keep_writing())

    async def _keep_writing(self) -> None:
        await self._pause(FIRST_WRITE_SECONDS)
        while self._has_news():
            try:
                size = await retrying(self._write)
            except StoreError as error:
                log.warning("run %s: the log or heartbeat of a step is not kept: %s", self._job.run, error)
                size, self._written, self._stored_beat = 0, self._buffer.count, self._beat
            await self._pause(max(WRITE_SECONDS, size / STORE_BYTES_PER_SECOND))

    async def _pause(self, seconds: float) -> None:
        if not self._ending.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._ending.wait()

    async def _write(self) -> int:
        job, recorder, size = self._job, self._recorder, 0
        if (beat := self._beat) is not self._stored_beat:
            masked = beat and replace(beat, details=_masked_details(beat.details, recorder.secrets))
            size += await attempt_logs.write_beat(
                self._storage, job.run, job.need.clearance, job.path, masked, recorder.fence
            )
            self._stored_beat = beat
        if (count := self._buffer.count) != self._written:
            size += await self._write_log(self._buffer.lines(), count)
            self._written = count
        return size

    async def _write_log(self, raw: list[Line], count: int) -> int:
        job, storage = self._job, self._storage

        def prepared() -> tuple[list[Line], bytes]:
            lines = self._recorder.masker.masked(raw)
            return lines, compressed(lines)

        lines, data = prepared() if len(raw) <= SMALL_LOG else await asyncio.to_thread(prepared)
        record = AttemptLog(
            job.intent[:8].hex(), job.path, job.attempt, self._recorder.cell, raw[0].time, count
        )
        if len(data) > INLINE_BYTES:
            with suppress(Unavailable):
                if await storage.blobs.shared():
                    return await attempt_logs.write_log(
                        storage, job.run, job.need.clearance, replace(record, key=self._key), data
                    )
            data = _shortened(lines)
        return await attempt_logs.write_log(storage, job.run, job.need.clearance, replace(record, lines=data))


def _scratch_base(home: Path) -> Path:
    """A container's home is often read-only, and /tmp is often in memory."""
    if os.access(home, os.W_OK):
        return home.absolute() / SCRATCH
    with suppress(FileNotFoundError):  # A cell that can write nowhere still runs steps that use no file.
        if (temporary := tempfile.gettempdir()) != "/tmp" or not os.access(ON_DISK, os.W_OK):
            return Path(temporary)
    return Path(ON_DISK)


def _shortened(lines: list[Line]) -> bytes:
    """For the store itself, when no blob store can take the log: a few first lines, and more last ones."""
    keep, width = 256, 1024
    while True:
        some = lines if len(lines) <= keep else [*lines[: keep // 4], *lines[keep // 4 - keep :]]
        data = compressed([replace(line, text=line.text[:width]) for line in some])
        if len(data) <= INLINE_BYTES:
            return data
        keep = keep * 3 // 4


def _masked_details(details: bytes | None, secrets: Mapping[str, str]) -> bytes | None:
    """Only what holds a secret is changed, since the next attempt goes on from these details."""

    def masked(value: Json) -> Json:
        if isinstance(value, dict):
            return {masked(key): masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [masked(item) for item in value]
        return mask(str(value), secrets) if find(value, secrets) else value

    if details is None or not secrets or not find(value := decode(details), secrets):
        return details
    return encode(masked(value))


async def _remove(folder: Path) -> None:
    if folder.exists():
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
