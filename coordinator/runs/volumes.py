"""Volumes: blobs that many runs share, so that one write and one sync serve them all.

A volume maps store keys, the owners, to envelopes. The owner's value names the volume. Nothing is added to a
volume once it is written. A member is erased by writing the volume again without it, under the same name.

`copy/RUN/VOLUME` says that the volume may hold something of the run which nothing names, so that no erasure
misses it. It is made before the volume is written, and goes in the commit that names the volume. It is made
again, as `DROPPED`, by the commit that stops naming it, and then goes once the member has.

Each write is on the condition that the volume is as its writer found it, so none brings back what another has
erased. An eraser that finds no volume leaves an empty one, which stops a first write that is still to come.

Each eraser first adds its runs to the note `volume/VOLUME`, which stays until no writer can still be at work.
Then an empty volume goes. Some S3 servers ignore conditions, so a writer also starts over if the note has
changed when it has written. Every version has all members that are named.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.ids import RUN_ID, run_id
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.batches import Change, commit_each, each, limited, paced
from cellmesh.coordinator.runs.blobs import MeshBlobs, damaged
from cellmesh.journal.store.contract import (
    Condition,
    Delete,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    Write,
)

FOLDER = "archive/volumes"
COPIES = "copy/"
NOTES = "volume/"
DROPPED = b"dropped"
VOLUME_BYTES = 256 * 1024
"""A volume takes no more members once it has this size, since all of it is read for one."""
VOLUMES_AT_ONCE = 16
COPIES_PER_PAGE = 100
TRIES = 20
NOTE_MILLISECONDS = 60 * 60 * 1000
"""Far longer than a call to a blob store may take."""

Edit = Mapping[bytes, bytes | None]
"""For the bytes of some members, their new bytes."""


class Member(NamedTuple):
    owner: str
    data: bytes
    writes: Callable[[str], Sequence[Write]]
    """Those that name the given volume."""
    conditions: Sequence[Condition]


class _Note(Struct, frozen=True):
    time: int
    dropped: list[str]


def is_id(text: str) -> bool:
    return RUN_ID.fullmatch(text) is not None


def blob_name(volume: str) -> str:
    return f"{FOLDER}/{volume[:5]}/{volume}"


def id_in(name: str) -> str | None:
    """None if the blob is no volume."""
    volume = name.rpartition("/")[2]
    return volume if is_id(volume) and name == blob_name(volume) else None


def run_of(key: str) -> str:
    """Of an owner, or of a key under `COPIES`."""
    return key.split("/")[1]


def copies(run: str) -> str:
    return f"{COPIES}{run}/"


def dropping(run: str, volume: str | None) -> list[Put]:
    """For the commit that stops naming a volume, if one was named. `purge` is to follow."""
    return [] if volume is None else [Put(copies(run) + volume, DROPPED)]


class Volumes:
    def __init__(self, store: Store, blobs: MeshBlobs) -> None:
        self._store, self._blobs = store, blobs
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unwritten: tuple[str, int] | None = None
        """A volume that the blob store refused, with its size."""

    async def read(self, volume: str) -> dict[str, bytes] | None:
        """By owner."""
        data = await self._blobs.get(name := blob_name(volume))
        return None if data is None else _members(name, data)

    async def ids(self) -> AsyncIterator[str]:
        async for name in self._blobs.direct.names(FOLDER):
            if (volume := id_in(name)) is not None:
                yield volume

    async def add(self, members: AsyncIterable[Member]) -> dict[str, int]:
        """Each is committed once it is durable, if its conditions hold. Gives those revisions, by run."""
        await self._require_writable()
        groups: list[list[Member]] = []
        landed: list[dict[str, int]] = []
        room = 0
        async for member in members:
            if room <= 0:
                if len(groups) == VOLUMES_AT_ONCE:
                    landed += await each(self._write, groups)
                    groups = []
                groups.append([])
                room = VOLUME_BYTES
            groups[-1].append(member)
            room -= len(member.data)
        landed += await each(self._write, groups)
        return {run: revision for some in landed for run, revision in some.items()}

    async def _write(self, members: list[Member]) -> dict[str, int]:
        store, volume = self._store, run_id(clock.now(), os.urandom(10))
        named = {copies(run_of(member.owner)) + volume: member for member in members}
        noting = [Change([Put(key, b"")], member.conditions) for key, member in named.items()]
        noted = {key: at for key, at in zip(named, await commit_each(store, noting), strict=True) if at}
        if not (content := {named[key].owner: named[key].data for key in noted}):
            return {}
        data = msgspec.msgpack.encode(content)
        try:
            is_written = await self._blobs.create(blob_name(volume), data)
        except StoreError:
            self._unwritten = volume, len(data)
            raise
        if not is_written:  # One of them is being erased. The others wait for the next round.
            await self._purge_all(noted)
            return {}
        naming = [
            Change([*named[key].writes(volume), Delete(key)], [*named[key].conditions, Modified(key, at)])
            async for key, at in paced(noted.items())
        ]
        revisions = dict(zip(noted, await commit_each(store, naming), strict=True))
        await self._purge_all(key for key, revision in revisions.items() if revision is None)
        return {run_of(key): revision for key, revision in revisions.items() if revision}

    async def _require_writable(self) -> None:
        """Each attempt leaves keys under `COPIES`, so none is made while the last would fail again."""
        if (unwritten := self._unwritten) is not None:
            # No key tracks it, so it may stay. It therefore names no run, and a folder has at most one.
            name = blob_name(unwritten[0]).removesuffix(unwritten[0]) + "trial"
            await self._blobs.place(name, bytes(unwritten[1]))
            await self._blobs.delete(name)
            self._unwritten = None

    async def discard(self, runs: Sequence[str]) -> None:
        """Erase all that the volumes hold of these runs and nothing names. A write under way then fails."""
        while runs:
            pages = await self._store.ranges(list(map(copies, runs)), limit=COPIES_PER_PAGE)
            found = [item for page in pages for item in page.items]
            unsure = [item for item in found if item.value != DROPPED]
            drops = [Change([Put(item.key, DROPPED)], [Modified(item.key, item.modified)]) for item in unsure]
            outcomes = zip(unsure, await commit_each(self._store, drops), strict=True)
            changed = {item.key for item, revision in outcomes if revision is None}
            await self._purge_all(item.key for item in found if item.key not in changed)
            runs = sorted(
                {*map(run_of, changed), *(run_of(page.items[0].key) for page in pages if page.more)}
            )

    async def _purge_all(self, dropped: Iterable[str]) -> None:
        for error in await self.purge(dropped):
            raise error

    async def purge(self, dropped: Iterable[str]) -> list[StoreError]:
        """Erase the members with these `DROPPED` keys. Gives what is wrong with volumes that keep theirs."""
        by_volume: defaultdict[str, list[str]] = defaultdict(list)
        for key in dropped:
            by_volume[key.rpartition("/")[2]].append(key)

        async def purge(volume: str) -> StoreError | None:
            try:
                await self.change(volume, list(map(run_of, by_volume[volume])))
            except Unavailable:
                raise
            except StoreError as error:
                return error
            await commit_each(self._store, [Change([Delete(key)]) for key in by_volume[volume]])
            return None

        return list(filter(None, await limited(purge, by_volume, VOLUMES_AT_ONCE)))

    async def settle(self, note: Item) -> None:
        """Finish what a writer that died may have left undone, if none can be at work any more."""
        if _is_old(_decoded(note)):
            await self.change(note.key.removeprefix(NOTES))

    async def change(self, volume: str, dropped: Collection[str] = (), edit: Edit | None = None) -> None:
        """Write it again without the members of these runs, which must never be named."""
        store, key = self._store, NOTES + volume
        async with self._locks.setdefault(volume, asyncio.Lock()):
            item, gone = None, set(dropped)
            while True:
                earlier = None if item is None else _decoded(item)
                gone.update(earlier.dropped if earlier else ())
                note = Put(key, msgspec.json.encode(_Note(clock.now(), sorted(gone))))
                if noted := await store.commit([note], [Modified(key, item.modified if item else 0)]):
                    break
                item = await store.get(key)
            seen, is_quiet = noted, earlier is not None and _is_old(earlier)
            while True:
                had_members = await self._rewrite(blob_name(volume), gone, edit, is_quiet)
                if (item := await store.get(key)) is None or item.modified == seen:
                    break
                gone.update(_decoded(item).dropped)
                seen = item.modified
            if is_quiet or (had_members and earlier is None):
                await store.commit([Delete(key)], [Modified(key, noted)])

    async def _rewrite(self, name: str, gone: set[str], edit: Edit | None, is_quiet: bool) -> bool:
        """Whether it had members. It `is_quiet` if its first write cannot still be to come."""
        for pause in islice(backoff(), TRIES):
            old = await self._blobs.get(name)
            members = {} if old is None else _members(name, old)
            kept = {
                owner: (edit and edit.get(data)) or data
                for owner, data in members.items()
                if run_of(owner) not in gone
            }
            new = msgspec.msgpack.encode(kept)
            if new != old and (kept or not members) and not await self._blobs.swap(name, old, new):
                await asyncio.sleep(pause)
                continue
            if not kept and (members or is_quiet):
                await self._blobs.delete(name)
            return bool(members)
        raise Unavailable(
            f"the blob store keeps refusing to write {name} on a condition: try again. "
            "If it is an S3 server that gets conditions wrong, set AWS_CONDITIONAL_PUT=disabled"
        )


def _members(name: str, data: bytes) -> dict[str, bytes]:
    try:
        return msgspec.msgpack.decode(data, type=dict[str, bytes])
    except ValueError:
        raise damaged(name) from None


def _decoded(note: Item) -> _Note:
    try:
        return msgspec.json.decode(note.value, type=_Note)
    except ValueError:
        raise StoreError(f"{note.key} is damaged, or from a newer cellmesh") from None


def _is_old(note: _Note) -> bool:
    return note.time < clock.now() - NOTE_MILLISECONDS
