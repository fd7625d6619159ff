"""Which items of a shared run are whose: an item is a customer's if a step in it is linked to their run."""

from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from cellmesh.coordinator.lifecycle import copies, erasure
from cellmesh.coordinator.runs import data_keys, summaries
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import By
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import values_in
from cellmesh.journal.store.contract import StoreError, Unavailable

Customer: TypeAlias = Labels | str
"""The labels of their run, or its id if those are erased or cannot be read."""
Link: TypeAlias = tuple[str, Kind]
"""A run that a step started, or took a message from, and the kind of the entry that says so."""


def item_of(step: Path) -> Path:
    """The innermost item or pass around it, or else the step."""
    return step[: max((depth for depth, (_, index) in enumerate(step, 1) if index is not None), default=None)]


def prefixes(path: Path) -> Iterator[Path]:
    return (path[:depth] for depth in range(1, len(path) + 1))


async def links(storage: Storage, run: str) -> AsyncIterator[tuple[Path, int, Link]]:
    """Each with its step and attempt."""
    async for piece in storage.pieces(run):
        for body, _ in piece.bodies():
            if body.kind in (Kind.CHILD, Kind.MESSAGE) and (other := (body.detail or {}).get("run")):
                yield body.path, body.attempt, (other, body.kind)


async def customer_of(storage: Storage, by: By | None, run: str, shared: Container[str]) -> Customer | None:
    """By the key of the run, or of the nearest above it that has one and is below all of `shared`.

    A label counts as a key unless customers are known by their correlation key.
    """
    while run not in shared and (found := await summaries.read(storage.store, run)):
        if found[0].indexes and not storage.keyring.holds(found[0].level):
            return run
        labels = await data_keys.labels(storage.store, storage.keyring, found[0])
        if labels.correlation or (by is not By.CORRELATION and labels.label):
            return labels
        if labels == Labels() and (found[0].indexes or await erasure.has_traced_holder(storage, run)):
            return run
        if found[0].parent is None:
            break
        run = found[0].parent
    return None


@dataclass(frozen=True, slots=True)
class Owners:
    """Of a step."""

    customers: frozenset[Customer]
    """The erasure of any of them takes all its payloads."""
    kept: frozenset[bytes]
    """The values that their runs were given, returned or sent, and still have."""


@dataclass(slots=True)
class OtherItems:
    """Those of the customers who are not being erased. Their runs are read only when an item is asked for."""

    storage: Storage
    by: By | None
    """None if they have no key. Then each child that an item started stands for a customer."""
    changing: Container[str]
    """The runs that this erasure may take payloads from, so that they vouch for no value."""
    _links: dict[str, dict[Path, set[Link]]] = field(default_factory=dict)
    _owners: dict[frozenset[Link], Owners] = field(default_factory=dict)

    async def add(self, counterparts: list[str]) -> None:
        """An item that one of them did not get far enough to link is for whom it is in the others."""
        anywhere = defaultdict[Path, set[Link]](set)
        for run in counterparts:
            self._links[run] = {}
            async for path, _, link in links(self.storage, run):
                self._links[run].setdefault(item_of(path), set()).add(link)
                anywhere[item_of(path)].add(link)
        for run in counterparts:
            self._links[run] = anywhere | self._links[run]

    async def owners(self, run: str, step: Path) -> Owners:
        items = self._links.get(run, {})
        linked = frozenset(link for item in prefixes(step) for link in items.get(item, ()))
        if linked not in self._owners:
            customers, kept = set[Customer](), set[bytes]()
            for other, kind in linked:
                try:
                    if customer := await customer_of(self.storage, self.by, other, self.changing):
                        customers.add(customer)
                        kept |= await self._values(other, kind) if isinstance(customer, Labels) else set()
                    elif self.by is None and other not in self.changing and item_of(step)[-1][1] is not None:
                        customers.add(other)
                        kept |= await self._values(other, kind)
                except Unavailable:
                    raise
                except (StoreError, Malformed):  # Another customer's damaged run must not stop this erasure.
                    customers.add(other)
            self._owners[linked] = Owners(frozenset(customers), frozenset(kept))
        return self._owners[linked]

    async def _values(self, run: str, link: Kind) -> set[bytes]:
        kinds = copies.OF_A_CHILD if link is Kind.CHILD else copies.OF_A_SENDER
        found = await summaries.read(self.storage.store, run)
        if found is None or not self.storage.keyring.holds(found[0].level):
            return set()
        return {
            value
            async for piece in self.storage.pieces(run)
            for body, payload in piece.bodies()
            if payload and body.kind in kinds
            for value in values_in(payload[SALT_SIZE:])
        }
