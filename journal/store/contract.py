"""What cellmesh asks of a key-value store and of a blob store."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Collection, Sequence
from typing import Protocol, TypeAlias, final

from msgspec import Struct

MAX_COMMIT_BYTES = 1024 * 1024
MAX_COMMIT_OPERATIONS = 100
"""Conditions plus writes. Every back end refuses a larger commit, so what runs on one runs on all."""


class StoreError(Exception):
    """The message names the store and the cause."""


class Unavailable(StoreError):
    """A retry may help. A commit that raised this may have been applied."""


class Full(Unavailable):
    """The disk or the quota is used up."""


class ReadOnly(StoreError):
    """The store can be read, but not written."""


class LeaseEnded(StoreError):
    """A write named a lease that has expired or was revoked. Nothing was written."""


class Item(Struct, frozen=True, gc=False):
    key: str
    value: bytes
    created: int
    modified: int
    """Revisions. They only grow, and the commits of one group may share one."""


class Page(Struct, frozen=True):
    items: list[Item]
    revision: int
    """Of the store when the page was read."""
    more: bool
    """A page may be cut short by its size in bytes, but never to nothing."""


class Created(Struct, frozen=True, gc=False):
    """Holds if the key was created at this revision, or is absent and the revision is 0."""

    key: str
    revision: int


class Modified(Struct, frozen=True, gc=False):
    """Holds if the key was last written at this revision, or is absent and the revision is 0."""

    key: str
    revision: int


@final
class Untouched(Struct, frozen=True, gc=False):
    """Holds if no key that is now under the prefix was written after this revision."""

    prefix: str
    since: int


class Put(Struct, frozen=True, gc=False):
    key: str
    value: bytes
    lease: int = 0
    """With a lease, the key is deleted when the lease ends."""


class Delete(Struct, frozen=True, gc=False):
    key: str


@final
class DeletePrefix(Struct, frozen=True, gc=False):
    prefix: str


Condition: TypeAlias = Created | Modified | Untouched
Write: TypeAlias = Put | Delete | DeletePrefix


class Changes(Struct, frozen=True):
    """What a watch saw. States between two of these may be skipped; the latest never is."""

    items: dict[str, Item | None]
    """None for a deleted key."""
    whole: bool
    """The items are everything under the prefix: first of all, and again after a gap in the watch."""


class Space(Struct, frozen=True):
    """In bytes, of a store that has a quota."""

    used: int
    quota: int

    @property
    def share(self) -> float:
        return self.used / self.quota


class Lease(Protocol):
    @property
    def id(self) -> int: ...

    def renew(self, key: str, value: bytes, modified: int) -> int | None:
        """Keep the lease alive and swap a key on it. Gives the new revision; None if either is lost.

        It blocks, for a third of the lease at most, and needs no event loop: a thread calls it, so that
        a busy loop cannot cost a cell its lease. After `Unavailable`, calling again with the same
        arguments is safe, also if the swap had been applied.
        """

    async def revoke(self) -> None: ...


class Store(Protocol):
    """Reads are linearizable, and a commit is on disk when it is acknowledged."""

    async def get(self, key: str) -> Item | None: ...

    async def range(
        self, prefix: str, *, after: str | None = None, limit: int = 1000, reverse: bool = False
    ) -> Page:
        """Keys in the order of their UTF-8 bytes, going on from `after` in the direction of travel."""

    async def ranges(self, prefixes: Sequence[str], *, limit: int = 1) -> list[Page]:
        """The first page under each prefix, in few round trips. No page is older than the one before it."""

    async def snapshot(self, prefixes: Sequence[str], *, after: str, limit: int) -> list[Page]:
        """A page under each of a few prefixes, going on from that prefix and `after`, all of one revision."""

    def commit(self, writes: Sequence[Write], conditions: Sequence[Condition] = ()) -> Awaitable[int | None]:
        """Apply all of the writes or none. Gives the revision, or None if a condition does not hold.

        No key may be written twice. Commits that gather while one is in flight go to disk together.
        """

    def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        """Follow a prefix until the generator is closed, through outages and compaction."""

    async def grant(self, seconds: float) -> Lease: ...

    async def place(self) -> bytes:
        """Where it is, by whatever address it is reached. It is an absolute path only for a file."""

    async def space(self) -> Space | None:
        """None if it has no quota, or does not tell. It is cheap enough to ask before every commit."""

    async def forget_history(self) -> bool:
        """Drop what is left of replaced and deleted values. False if that is up to the store's operator."""

    async def close(self) -> None: ...


class Blobs(Protocol):
    """Names are `/`-separated, of letters, digits, `.`, `_` and `-`."""

    address: str
    """Where it is, as this process names it."""

    async def inode(self, folder: str) -> int | None:
        """A number that a folder has at every mount point and a copy of it lacks, if there is one."""

    async def put(self, name: str, data: bytes) -> None:
        """Whole or not at all, and durable on return."""

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """As `put`, if the blob is still `old`, or absent for None. It may also fail for a rival's sake."""

    async def get(self, name: str) -> bytes | None: ...

    async def delete(self, name: str) -> None: ...

    async def delete_folder(self, folder: str) -> None: ...

    async def occupied(self, folders: Collection[str]) -> set[str]:
        """Those that may hold something, in far fewer calls than one for each."""

    def names(self, folder: str) -> AsyncIterator[str]:
        """Of every blob under a folder, at any depth and in no order."""


async def scan(store: Store, prefix: str, *, after: str | None = None) -> AsyncIterator[Item]:
    """Every item under a prefix, a page at a time. The pages are not one snapshot."""
    while True:
        page = await store.range(prefix, after=after)
        for item in page.items:
            yield item
        if not page.more:
            return
        after = page.items[-1].key
