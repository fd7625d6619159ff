"""Volumes: blobs that many runs share, so that one write and one sync serve them all.

A volume maps store keys, the owners, to envelopes. The owner's value names the volume. Nothing is added to a
volume once it is written. A member is erased by writing the volume again without it, under the same name.

`copy/RUN/VOLUME` says that the volume may hold something of the run which nothing names, so that no erasure
misses it. It is made before the volume is written, and goes in the commit that names the volume. It is made
again, as `DROPPED`, by the commit that stops naming it, and then goes once the member has.

A blob store cannot write on a condition, so one writer can bring back what another has erased. Each therefore
adds its runs to the note `volume/VOLUME` before it reads, and starts over if the note has changed when it has
written. The note stays until no writer can still be at work. Every version has all members that are named.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.ids import RUN_ID, run_id
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.batches import Change, commit_each, each, limited, paced
from cellmesh.coordinator.runs.blobs import MeshBlobs, damaged
from cellmesh.journal.store.blobs import FolderBlobs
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
        if (data := await self._blobs.get(name := blob_name(volume))) is None:
            return None
        try:
            return msgspec.msgpack.decode(data, type=dict[str, bytes])
        except ValueError:
            raise damaged(name) from None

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
            await self._blobs.deposit(blob_name(volume), data)
        except StoreError:
            self._unwritten = volume, len(data)
            raise
        naming = [
            Change([*named[key].writes(volume), Delete(key)], [*named[key].conditions, Modified(key, at)])
            async for key, at in paced(noted.items())
        ]
        revisions = dict(zip(noted, await commit_each(store, naming), strict=True))
        for error in await self.purge(key for key, revision in revisions.items() if revision is None):
            raise error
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
            for error in await self.purge(item.key for item in found if item.key not in changed):
                raise error
            runs = sorted(
                {*map(run_of, changed), *(run_of(page.items[0].key) for page in pages if page.more)}
            )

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
        store, key, name = self._store, NOTES + volume, blob_name(volume)
        async with self._locks.setdefault(volume, asyncio.Lock()):
            item, gone = None, set(dropped)
            while True:
                earlier = None if item is None else _decoded(item)
                gone.update(earlier.dropped if earlier else ())
                note = Put(key, msgspec.json.encode(_Note(clock.now(), sorted(gone))))
                if noted := await store.commit([note], [Modified(key, item.modified if item else 0)]):
                    break
                item = await store.get(key)
            seen = noted
            if earlier is not None:
                await self._delete_drafts(name)
            while True:
                found, failure = False, None
                try:
                    found = await self._rewrite(volume, gone, edit)
                except StoreError as error:  # As when another writer has deleted its draft.
                    failure = error
                if (item := await store.get(key)) is None or item.modified == seen:
                    break
                gone.update(_decoded(item).dropped)
                seen = item.modified
            if failure is not None:
                raise failure
            # One that is not there may be about to be written for the first time.
            if _is_old(earlier) if earlier else found:
                await store.commit([Delete(key)], [Modified(key, noted)])

    async def _rewrite(self, volume: str, gone: set[str], edit: Edit | None) -> bool:
        """Whether it was there."""
        name = blob_name(volume)
        if (members := await self.read(volume)) is None:
            await self._delete_drafts(name)
            return False
        kept = {
            owner: (edit and edit.get(data)) or data
            for owner, data in members.items()
            if run_of(owner) not in gone
        }
        if not kept:
            await self._blobs.delete(name)
        elif kept != members:
            await self._blobs.replace(name, msgspec.msgpack.encode(kept))
        return True

    async def _delete_drafts(self, name: str) -> None:
        if isinstance(self._blobs.direct, FolderBlobs):
            await self._blobs.direct.delete_drafts(name.rpartition("/")[0], of=name)


def _decoded(note: Item) -> _Note:
    try:
        return msgspec.json.decode(note.value, type=_Note)
    except ValueError:
        raise StoreError(f"{note.key} is damaged, or from a newer cellmesh") from None


def _is_old(note: _Note) -> bool:
    return note.time < clock.now() - NOTE_MILLISECONDS
