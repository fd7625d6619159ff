"""Commits that wait for the one in flight, and which of them may go to disk together."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

from msgspec import Struct

from cellmesh.journal.store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_OPERATIONS,
    Condition,
    Delete,
    DeletePrefix,
    Full,
    Put,
    StoreError,
    Unavailable,
    Untouched,
    Write,
)

MAX_KEY_BYTES = 4096
MAX_WAITING_COMMITS = 100_000
MAX_PASSED_OVER = 128
"""Ends the search for a group, so that a long queue for one key is not read through for each commit."""

_key, _value = attrgetter("key"), attrgetter("value")

Outcome: TypeAlias = int | StoreError | None
Fits: TypeAlias = Callable[[int, int, int], bool]
"""Whether a group may have so many members, operations in its widest member, and bytes."""


class Span(Struct, gc=False):
    """A set of keys, given one by one and by prefix."""

    keys: set[str] = set()
    prefixes: tuple[str, ...] = ()

    def add(self, other: "Span") -> None:
        self.keys |= other.keys
        self.prefixes += other.prefixes

    def overlaps(self, other: "Span") -> bool:
        if not self.keys.isdisjoint(other.keys):
            return True
        return bool(self.prefixes or other.prefixes) and (self._covers(other) or other._covers(self))

    def _covers(self, other: "Span") -> bool:
        return bool(self.prefixes) and any(
            name.startswith(self.prefixes) for name in (*other.keys, *other.prefixes)
        )


class Member(Struct):
    writes: tuple[Write, ...]
    conditions: tuple[Condition, ...]
    puts: list[Put]
    """Those among its writes."""
    written: Span
    touched: Span
    """Written, or named by a condition."""
    size: int
    outcome: "asyncio.Future[int | None]"

    def settle(self, outcome: Outcome) -> None:
        if self.outcome.done():
            return
        if isinstance(outcome, StoreError):
            # A copy, because each caller's traceback is added to the exception that it gets.
            self.outcome.set_exception(type(outcome)(*outcome.args))
        else:
            self.outcome.set_result(outcome)


class Waiting:
    """The queue of commits. They are added on the event loop; any one thread may take them.

    No member of a group touches what an earlier member writes. So judging every condition against the
    state before the group gives the same answers as applying the members one by one.
    """

    def __init__(self, store: str, fits: Fits) -> None:
        self._store = store
        self._fits = fits
        self._members: deque[Member] = deque()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._members)

    def has_only_one(self, size: int) -> bool:
        """Of at most this size. Ask only while no thread takes from it."""
        return len(self._members) == 1 and self._members[0].size <= size

    def add(self, writes: Sequence[Write], conditions: Sequence[Condition]) -> "asyncio.Future[int | None]":
        if len(self._members) >= MAX_WAITING_COMMITS:
            raise Unavailable(f"{self._store} is not keeping up: {MAX_WAITING_COMMITS} commits are waiting")
        member = self._checked(tuple(writes), tuple(conditions))
        with self._lock:
            self._members.append(member)
        return member.outcome

    def take(self) -> list[Member]:
        """The next group. A member never overtakes one whose outcome it could change, or depend on."""
        group: list[Member] = []
        with self._lock:
            if len(self._members) == 1:
                return [self._members.pop()]
            passed: list[Member] = []
            written, awaited = Span(), Span()
            widest = size = 0
            while self._members and len(passed) < MAX_PASSED_OVER:
                member = self._members[0]
                if member.touched.overlaps(written) or (passed and member.written.overlaps(awaited)):
                    passed.append(member)
                    awaited.add(member.touched)
                else:
                    widest = max(widest, len(member.writes), len(member.conditions))
                    size += member.size
                    if group and not self._fits(len(group) + 1, widest, size):
                        break
                    group.append(member)
                written.add(member.written)
                self._members.popleft()
            self._members.extendleft(reversed(passed))
        return group

    def take_doomed(self, error: StoreError) -> list[Member]:
        """In an outage the whole queue fails at once. Else each group would wait out its own timeout."""
        if not isinstance(error, Unavailable) or isinstance(error, Full):
            return []
        with self._lock:
            members = list(self._members)
            self._members.clear()
        return members

    def _checked(self, writes: tuple[Write, ...], conditions: tuple[Condition, ...]) -> Member:
        if (operations := len(writes) + len(conditions)) > MAX_COMMIT_OPERATIONS:
            raise self._refusal(f"{operations} operations; the limit is {MAX_COMMIT_OPERATIONS}")
        puts = [write for write in writes if type(write) is Put]
        names: list[str] = list(map(_key, puts))
        prefixes: tuple[str, ...] = ()
        size = sum(map(len, map(_value, puts)))
        if len(puts) < len(writes):
            names += [write.key for write in writes if type(write) is Delete]
            prefixes = tuple([write.prefix for write in writes if type(write) is DeletePrefix])
        written = Span(set(names), prefixes)
        if (repeats := len(written.keys) < len(names)) or prefixes:
            for key in names:
                if (repeats and names.count(key) > 1) or key.startswith(prefixes):
                    raise self._refusal(f"two writes to the key {key!r}")
        for condition in conditions:
            if type(condition) is Untouched:
                prefixes += (condition.prefix,)
            else:
                names.append(condition.key)
        touched = Span(set(names), prefixes)
        names += prefixes
        named = len("".join(names).encode())
        if named > MAX_KEY_BYTES and (longest := max(len(name.encode()) for name in names)) > MAX_KEY_BYTES:
            raise self._refusal(f"a key of {longest} bytes; the limit is {MAX_KEY_BYTES}")
        if (size := size + named) > MAX_COMMIT_BYTES:
            raise self._refusal(f"{size} bytes; the limit is {MAX_COMMIT_BYTES}")
        outcome = asyncio.get_running_loop().create_future()
        return Member(writes, conditions, puts, written, touched, size, outcome)

    def _refusal(self, excess: str) -> StoreError:
        return StoreError(f"{self._store} refuses a commit with {excess}")
