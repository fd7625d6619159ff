"""Carrying the same messages through the store, between cells that cannot reach each other.

A relayed message lives on the lease of the cell that it is for, so none outlasts its reader.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Literal

import msgspec
from msgspec import Struct

from cellmesh.cell.peers.direct import Undelivered
from cellmesh.cell.peers.messages import HOLD_SECONDS, Refused
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.store.contract import Delete, Item, Put, StoreError

RELAYED = "parcel/"
INLINE_BYTES = 256 * 1024
REPLY_SECONDS = HOLD_SECONDS + 10.0
OPENED_AT_ONCE = 256


class _Relayed(Struct, frozen=True):
    v: Literal[1]
    kind: Literal["request", "reply", "refusal"]
    sender: int
    message: bytes | None
    """None if it is in the blob store, under the name of its key."""


class StoreRelay:
    def __init__(
        self, storage: Storage, lease: int, answer: Callable[[bytes], Awaitable[bytes]] | None
    ) -> None:
        """A cell that takes no jobs has no `answer`."""
        self._storage, self._lease, self._answer = storage, lease, answer
        self._awaited: dict[str, asyncio.Future[_Relayed]] = {}
        self._used = asyncio.Event()
        self._room = asyncio.Semaphore(OPENED_AT_ONCE)
        self._spilled_to: set[int] = set()

    async def carry(self, lease: int, message: bytes) -> bytes:
        self._used.set()
        name = os.urandom(12).hex()
        awaited = self._awaited[name] = asyncio.get_running_loop().create_future()
        try:
            await self._send(lease, name, "request", message)
            async with asyncio.timeout(REPLY_SECONDS):
                reply: _Relayed = await awaited
        except (StoreError, TimeoutError) as error:
            raise Undelivered(str(error) or "it does not answer") from None
        finally:
            del self._awaited[name]
        if reply.message is None:
            raise Undelivered("its reply is not in the blob store: do all cells share one?")
        if reply.kind == "refusal":
            raise Undelivered(f"it refused: {reply.message.decode(errors='replace')!r}")
        return reply.message

    async def clear(self, lease: int) -> None:
        """Remove the large messages that a cell which has gone did not read."""
        if lease in self._spilled_to:
            self._spilled_to.remove(lease)
            with suppress(StoreError):
                await self._storage.blobs.delete_folder(f"{RELAYED}{lease}")

    async def watch(self) -> None:
        if self._answer is None:
            await self._used.wait()
        prefix = f"{RELAYED}{self._lease}/"
        async with asyncio.TaskGroup() as group, aclosing(self._storage.store.watch(prefix)) as watch:
            async for changes in watch:
                for item in changes.items.values():
                    if item is not None:
                        await self._room.acquire()
                        group.create_task(self._receive(item)).add_done_callback(
                            lambda _: self._room.release()
                        )

    async def _send(
        self, lease: int, name: str, kind: Literal["request", "reply", "refusal"], message: bytes
    ) -> None:
        key, large = f"{RELAYED}{lease}/{name}", len(message) > INLINE_BYTES
        if large:
            self._spilled_to.add(lease)
            await self._storage.blobs.put(key, message)
        relayed = _Relayed(1, kind, self._lease, None if large else message)
        await self._storage.store.commit([Put(key, msgspec.msgpack.encode(relayed), lease)])

    async def _receive(self, item: Item) -> None:
        """If anything here fails, the sender's wait runs out and it asks again."""
        storage, name = self._storage, item.key.rpartition("/")[2]
        with suppress(StoreError, msgspec.DecodeError):
            await retrying(lambda: storage.store.commit([Delete(item.key)]))
            relayed = msgspec.msgpack.decode(item.value, type=_Relayed)
            if relayed.message is None:
                relayed = msgspec.structs.replace(relayed, message=await storage.blobs.get(item.key))
                await storage.blobs.delete(item.key)
            if relayed.kind != "request":
                if (awaited := self._awaited.get(name)) is not None and not awaited.done():
                    awaited.set_result(relayed)
            elif self._answer is not None:
                try:
                    reply = await self._answer(relayed.message or b"")
                except Refused as refusal:
                    await self._send(relayed.sender, name, "refusal", str(refusal).encode())
                else:
                    await self._send(relayed.sender, name, "reply", reply)
