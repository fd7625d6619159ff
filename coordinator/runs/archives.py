"""The journals of sealed runs, in the blob store.

An archive is a head with the last piece of the journal, and parts with the stream of the pieces before it. So
any run's ending takes one read. A short run is only a head, in a volume that it shares with others. One that
is long, or was rewritten, has a folder. Each blob there is encrypted under its name and the head counts the
parts, so none can be swapped, moved or dropped unnoticed.

`archived/RUN` is an envelope that names the head or its volume, and holds the key. The head has a copy of the
wrapped key, only for a store that is restored from before the run was archived.

A name begins with a generation: one above that of the record which its writer will replace, on condition
that the record is unchanged. So all else of the record's generation or below will never be named, and can go.
An archive in a volume is of the first generation.
"""

import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from functools import partial

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys, volumes
from cellmesh.coordinator.runs.blobs import MeshBlobs, damaged
from cellmesh.coordinator.runs.spills import computed, stepped
from cellmesh.journal.compression import PartReader, PartWriter, compress, decompress
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import DataKey, Envelope, Keyring
from cellmesh.journal.pieces import Journal, cut
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import Item, Put, Store, StoreError

PART_BYTES = 4 * 1024 * 1024
NAME = re.compile(r"archive/\w{5}/(?P<run>\w{26})/(?P<head>(?P<generation>\d+)-[0-9a-f]{16})(?P<part>-\d+)?")


class Gone(StoreError):
    """A blob of the archive is not there, as when a redaction has replaced it meanwhile."""


class _Head(msgspec.Struct, frozen=True, array_like=True):
    parts: int
    redacted: int
    size: int
    last: bytes
    """The last piece, compressed from this size."""


def blob_names(record: Item) -> list[str]:
    """Those that an `archived/RUN` key names, the head first. Raises `Malformed`."""
    named = Envelope.decode(record.value, record.key).clear.decode(errors="replace")
    if volumes.is_id(named):
        return [volumes.blob_name(named)]
    head, _, parts = named.partition(" ")
    name = f"{keys.archive_folder(record.key.removeprefix(keys.archived('')))}/{head}"
    if not (NAME.fullmatch(name) and re.fullmatch("[0-9]{1,7}", parts)):
        raise Malformed(f"{record.key} has been changed or damaged: restore it from a backup")
    return [name, *(f"{name}-{number}" for number in range(int(parts)))]


def head_name(record: Item) -> str:
    return blob_names(record)[0]


def volume_of(record: Item | None) -> str | None:
    """Raises `Malformed`."""
    return None if record is None else volumes.id_in(head_name(record))


def _record(run: str, key: DataKey, named: str) -> Put:
    return Put(keys.archived(run), key.envelope(b"", named.encode()))


def _generation(name: str) -> int:
    return 1 if volumes.id_in(name) else int(name.rpartition("/")[2].partition("-")[0])


class Archive(Struct, frozen=True):
    """Reading it raises `Gone`, or `StoreError` for a blob that is damaged."""

    run: str
    name: str
    _blobs: MeshBlobs
    _key: DataKey
    _head: _Head

    @property
    def redacted(self) -> int:
        """How many of its payloads are."""
        return self._head.redacted

    @property
    def size(self) -> int:
        """At least this many bytes pass through memory when it is read."""
        return self._head.size + self._head.parts * PART_BYTES

    @property
    def record(self) -> Put:
        named = volumes.id_in(self.name) or f"{self.name.rpartition('/')[2]} {self._head.parts}"
        return _record(self.run, self._key, named)

    async def last(self) -> Journal:
        return await computed(self._head.size, lambda: Journal.decode(self.run, decompress(self._head.last)))

    async def pieces(self) -> AsyncIterator[Journal]:
        reader = PartReader()
        for number in range(self._head.parts):
            if (data := await self._blobs.get(name := f"{self.name}-{number}")) is None:
                raise Gone(str(self._blobs.lacks(name)))
            try:
                parts = reader.feed(self._key.decrypt(name, data))
            except Malformed:
                raise damaged(name) from None
            pieces = map(lambda part: Journal.decode(self.run, part[1]), parts)  # noqa: C417
            async for piece in stepped(PART_BYTES, pieces):
                yield piece
        yield await self.last()


class Archives:
    def __init__(self, store: Store, blobs: MeshBlobs, keyring: Keyring) -> None:
        self._store, self._blobs, self._keyring = store, blobs, keyring
        self.volumes = volumes.Volumes(store, blobs)

    async def open(self, run: str) -> Archive | None:
        """None if the run is not archived. Raises `Locked`, `Malformed` and `Gone`."""
        tried = None
        while (record := await self._store.get(keys.archived(run))) is not None:
            if (name := head_name(record)) == tried:
                raise Gone(str(self._blobs.lacks(name)))
            key = self._keyring.unwrap(
                (envelope := Envelope.decode(record.value, record.key)).wrapped, record.key
            )
            key.opened(envelope)
            if (archive := await self.find(run, name, key)) is not None:
                return archive
            tried = name  # A redaction may have replaced it since the record was read.
        return None

    async def find(self, run: str, name: str, key: DataKey | None = None) -> Archive | None:
        """By its head. Without a key, with the copy in there."""
        owner, volume = keys.archived(run), volumes.id_in(name)
        data = (await self.volumes.read(volume) or {}).get(owner) if volume else await self._blobs.get(name)
        if data is None:
            return None
        try:
            envelope = Envelope.decode(data, name)
            key = key or self._keyring.unwrap(envelope.wrapped, owner)
            head = key.opened(envelope) if volume else key.decrypt(name, envelope.ciphertext)
        except Malformed:
            raise damaged(name) from None
        return Archive(run, name, self._blobs, key, msgspec.msgpack.decode(head, type=_Head))

    def for_volume(self, journal: Journal, level: str | None) -> tuple[bytes, Callable[[str], Put]]:
        """The archive of a short run, and what gives its record from the id of its volume."""
        key, data = self._keyring.new_key(level, keys.archived(journal.run)), b"".join(journal.fragments())
        head = _Head(0, len(journal.redacted), len(data), compress(data))
        return key.envelope(msgspec.msgpack.encode(head)), partial(_record, journal.run, key)

    async def write(
        self, run: str, level: str | None, pieces: AsyncIterable[Journal], replaced: Item | None = None
    ) -> Archive:
        """Durable, and read back. Commit its `record` on condition that `replaced` is still the record."""
        generation = 1 if replaced is None else _generation(head_name(replaced)) + 1
        name = f"{keys.archive_folder(run)}/{generation}-{os.urandom(8).hex()}"
        key = self._keyring.new_key(level, keys.archived(run))
        # With no blob store named, only a rewrite comes here, and its archive stays in the store.
        put = self._blobs.deposit if self._blobs.named else self._blobs.put
        writer, held, last, parts, redacted = PartWriter(), bytearray(), None, 0, 0

        async def put_parts(at_least: int) -> None:
            nonlocal parts
            while len(held) >= at_least:
                await put(f"{name}-{parts}", key.encrypt(f"{name}-{parts}", bytes(held[:PART_BYTES])))
                del held[:PART_BYTES]
                parts += 1

        streams = False
        async for piece in pieces:
            if last is not None:
                streams = True
                async for chunk in stepped(last.size, writer.add(0, last.fragments())):
                    held += chunk
                    await put_parts(PART_BYTES)
            last, redacted = piece, redacted + len(piece.redacted)
        if last is None:
            raise Malformed(f"the run {run} has no entries to archive")
        if streams:
            held += writer.finish()
            await put_parts(1)
        data = b"".join(last.fragments())
        head = _Head(parts, redacted, len(data), await computed(len(data), partial(compress, data)))
        await put(name, Envelope(key.wrapped, b"", key.encrypt(name, msgspec.msgpack.encode(head))).encode())
        return Archive(run, name, self._blobs, key, head)

    async def write_whole(self, journal: Journal, level: str | None, replaced: Item | None = None) -> Put:
        """Gives the record."""

        async def pieces() -> AsyncIterator[Journal]:
            for piece in cut(journal):
                yield piece

        return (await self.write(journal.run, level, pieces(), replaced)).record

    async def prune(self, run: str, *, drafts: bool = False) -> None:
        """Delete what was replaced, or left by a writer that failed, once the entries have left the store.

        With `drafts` also what a killed writer had half written, which makes one that is at work fail.
        """
        folder = keys.archive_folder(run)
        if (record := await self._store.get(keys.archived(run))) is None:
            await self._blobs.delete_folder(folder)
            return
        current = head_name(record)
        found = [match async for name in self._blobs.names(folder) if (match := NAME.fullmatch(name))]
        # Heads go first, so that no recovery takes an archive that has lost a part.
        for match in sorted(found, key=lambda match: bool(match["part"])):
            if f"{folder}/{match['head']}" != current and int(match["generation"]) <= _generation(current):
                await self._blobs.delete(match[0])
        if drafts and isinstance(self._blobs.direct, FolderBlobs):
            await self._blobs.direct.delete_drafts(folder)
