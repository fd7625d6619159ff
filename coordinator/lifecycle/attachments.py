"""The logs and files of a run follow its payloads: into the archive, and out by redaction or retention."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from cellmesh.coordinator.runs import attempt_logs, files, keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.file_references import ids_in
from cellmesh.journal.pieces import Journal
from cellmesh.journal.records import Path
from cellmesh.journal.redaction import Selection
from cellmesh.journal.store.contract import StoreError


class Erasure(Struct, frozen=True):
    """What goes with the payloads that a redaction has chosen."""

    logs: dict[str, set[str]]
    """For each run, the ids of its attempts' logs."""
    files: set[str]


async def release_unnamed(storage: Storage, run: str) -> None:
    """Let go of the files that no payload of a sealed run names, or all if it is deleted. Safe to repeat."""
    summary, held = await asyncio.gather(storage.store.get(keys.summary(run)), files.held_by(storage, run))
    if held and summary is not None:
        async for piece in storage.pieces(run):
            held -= named(piece)
    for file in held:
        await files.release(storage, run, file)


async def recover_files(storage: Storage, run: str, tenant: str, named: set[str]) -> None:
    """For a run that was archived after the backup from which the store was restored."""
    for file in named:
        if not await files.is_known(storage, file):
            await files.register(storage, tenant, [], file)
        await files.hold(storage, tenant, [run], file)


async def chosen(
    storage: Storage,
    selection: Selection,
    takes_log: Callable[[str, Path, str], Awaitable[bool]] | None = None,
) -> Erasure:
    """A log goes with any payload of its attempt, or if it holds a chosen text. A file goes with the payload
    that is the first in its run to name it. `takes_log` judges a log by its run, step and text, in place of
    the selection."""
    erasure = Erasure({}, set())
    for run in selection.runs:
        seqs = set(selection.entries.get(run, ()))
        attempts, seen, held = set(), set[str](), await files.held_by(storage, run)
        async for piece in storage.pieces(run):
            for body, payload in piece.bodies():
                new = set(map(files.name_of, ids_in(payload))) - seen if payload and held else set()
                seen |= new
                if body.seq in seqs or (body.payload_hash and payload is None):
                    attempts.add((body.path, body.attempt))
                    erasure.files.update(new & held)
        erasure.logs[run] = set()
        for log in await attempt_logs.read_logs(storage, run):
            goes = (log.path, log.attempt) in attempts
            if not goes and (takes_log or selection.needles):
                text = "\n".join(line.text for line in await attempt_logs.read_lines(storage, run, log))
                goes = await takes_log(run, log.path, text) if takes_log else selection.matches(text)
            if goes:
                erasure.logs[run].add(log.id)
    return erasure


async def erase(storage: Storage, erasure: Erasure) -> None:
    """Before the payloads, by which `chosen` would find the same things again after a crash."""
    if await storage.blobs.is_foreign() or (storage.blobs.named and not await storage.blobs.shared()):
        raise StoreError("a run cannot be redacted until the whole mesh shares one blob store")
    for run, logs in erasure.logs.items():
        await attempt_logs.pack(storage, run, logs)
        for file in erasure.files & await files.held_by(storage, run):
            await files.release(storage, run, file)


def named(piece: Journal) -> set[str]:
    """The files that its payloads name."""
    return {files.name_of(id) for payload in piece.objects.values() for id in ids_in(payload)}
