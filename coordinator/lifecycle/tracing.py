"""What goes from a holder: a run that started one of a customer's runs, or took a message from one.

The step that did so is the customer's. So is the rest of its item, if it is in a `parallel` or a climb, with
the children that were started there and have no key of their own. All that goes, in the holder and its
counterparts, and so does whatever repeats a value from it, there and in the runs above.

Another customer's item keeps the values that their own run has. If it loses a payload all the same, the
values of that are traced now, since their own erasure no longer can.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from cellmesh.coordinator.lifecycle import attachments, copies, erasure
from cellmesh.coordinator.lifecycle.counterparts import Counterparts, node_of
from cellmesh.coordinator.lifecycle.customer_items import (
    Customer,
    OtherItems,
    Owners,
    customer_of,
    item_of,
    links,
    prefixes,
)
from cellmesh.coordinator.runs import data_keys, summaries
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import (
    Choice,
    Selection,
    TooManyValues,
    add_values,
    select,
    spellings,
    values_in,
)

_FEW_NEEDLES = 200
"""Up to so many, a search for each is faster than one pass over the text."""
_SHORTEST_NEEDLE = 3
"""One character in quotes."""


class _Lost(Exception):
    """A payload to trace from has gone already, so nothing tells which others repeat it."""


def _within(path: Path, items: Container[Path]) -> bool:
    return any(each in items for each in prefixes(path))


class _Needles:
    """There can be some for each item of a large batch."""

    def __init__(self, needles: Collection[bytes]) -> None:
        self._needles, self._lengths = frozenset(needles), defaultdict[bytes, set[int]](set)
        for needle in needles:
            self._lengths[needle[:_SHORTEST_NEEDLE]].add(len(needle))

    def found_in(self, data: bytes) -> set[bytes]:
        if len(self._needles) <= _FEW_NEEDLES:
            return {needle for needle in self._needles if needle in data}
        return {
            part
            for at in range(len(data))
            for length in self._lengths.get(data[at : at + _SHORTEST_NEEDLE], ())
            if (part := data[at : at + length]) in self._needles
        }


def _stands_outside(needle: bytes, data: bytes, kept: Collection[bytes]) -> bool:
    """Whether it is there other than as a kept value or a part of one, as `Anna` is of `Annabel`."""
    for value in sorted((value for value in kept if needle in value), key=len, reverse=True):
        data = data.replace(value, b"\0")
    return needle in data


@dataclass(frozen=True, slots=True)
class Copies:
    """All that is to go for one holder."""

    selection: Selection
    attached: attachments.Erasure
    takes_label: Callable[[str], bool]
    traced: Mapping[str, Collection[int]]
    """By run, the entries whose copies all go too, but for those that a later erasure is sure to find."""
    is_everything: bool = False
    """The values could not be traced."""

    async def drop_labels(self, storage: Storage, unlisted: Container[str]) -> None:
        """A label can outlast the payload that had it."""
        for run in self.selection.runs:
            await erasure.drop_labels(storage, run, self.takes_label, unlists=run in unlisted)


@dataclass(slots=True)
class Trace:
    """For one holder. It changes nothing."""

    storage: Storage
    by: By | None
    theirs: Container[str]
    """The runs that are erased whole."""
    holder: str
    sources: Mapping[str, Summary]
    """The customer's runs that it started or took a message from."""
    runs: list[str] = field(default_factory=list)
    """Those that may lose payloads."""
    unsure: set[str] = field(default_factory=set)
    """The children in reruns that stay, and may be counterparts of those in the customer's items."""
    _levels: list[list[str]] = field(default_factory=list)
    _steps: dict[tuple[Path, int], Summary] = field(default_factory=dict)
    _items: dict[str, set[Path]] = field(default_factory=dict)
    _helpers: dict[str, bool] = field(default_factory=dict)
    """Each with whether it was erased as another customer's."""
    _chosen: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    _traced: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    _values: set[bytes] = field(default_factory=set)
    """The customer's."""
    _of_others: dict[bytes, frozenset[Customer]] = field(default_factory=dict)
    """The values of what other customers' items lose, each with those customers."""

    async def locate(self, families: Families | None, is_erasable: Callable[[str], Awaitable[bool]]) -> bool:
        """Finds `runs`. False if one cannot be changed now. Each is asked, so that all those are named."""
        storage, line = self.storage, [self.holder]
        for run in line:  # First by the summaries, which say whether the journals may be read.
            if (found := await summaries.read(storage.store, run)) and found[0].parent:
                line.append(found[0].parent)
        if False in [await is_erasable(run) for run in line]:
            return False
        counterparts = Counterparts(storage, families)
        levels = await counterparts.lineage([self.holder])
        self._levels = [[run for run in level if run not in self.theirs] for level in reversed(levels)]
        self.runs = [run for level in self._levels for run in level]
        self._steps = {
            (path, attempt): self.sources[other]
            async for path, attempt, (other, _) in links(storage, self.holder)
            if other in self.sources
        }
        await self._find_items(counterparts)
        await self._find_helpers()
        self.unsure = set(await counterparts.with_payloads(self.unsure))
        return False not in [await is_erasable(run) for run in self.runs]

    async def copies(self, changing: Container[str]) -> Copies:
        """After `locate`. `changing` has every run that the erasure may take payloads from."""
        storage = self.storage
        try:
            await self._take_items()
            await self._take_helpers()
        except (_Lost, TooManyValues):
            everything = await select(partial(storage.pieces_of, self.runs), Choice(everything=True))
            return Copies(everything, await attachments.chosen(storage, everything), bool, {}, True)
        others = OtherItems(storage, self.by, changing)
        for level in self._levels:
            await others.add(level)
        new = await self._take_copies(others, self._values)
        while new:
            new = await self._take_copies(others, new)
        needles = _Needles(self._values | self._of_others.keys())

        async def takes_log(run: str, step: Path, text: str) -> bool:
            return any([await self._copy(others, needles, run, step, each) for each in spellings(text)])

        selection = Selection(
            self.runs, {run: sorted(seqs) for run, seqs in self._chosen.items() if seqs}, []
        )
        return Copies(
            selection,
            await attachments.chosen(storage, selection, takes_log),
            lambda label: any(map(needles.found_in, spellings(label))),
            self._traced,
        )

    async def unlisted(self, found: Copies, is_theirs: Callable[[str], bool] | None = None) -> list[str]:
        """The runs that leave the index of a label that they lose. It stays if it may be another's key."""
        storage, runs = self.storage, []
        unlists = bool if self.by is By.CORRELATION else is_theirs
        for run in found.selection.runs:
            if unlists and (stored := await summaries.read(storage.store, run)):
                label = (await data_keys.labels(storage.store, storage.keyring, stored[0])).label
                runs += [run] if label and found.takes_label(label) and unlists(label) else []
        return runs

    async def missed_rerun(self) -> str | None:
        """One that was left out or began meanwhile. Once the copies have gone, no other can begin."""
        top = [*(await copies.descent(self.storage, self.holder))[0], self.holder][0]
        reruns = (each.id for each in await Families(self.storage.store).relatives(top))
        return next((run for run in reruns if run not in self.runs and run not in self.theirs), None)

    async def _find_items(self, counterparts: Counterparts) -> None:
        """By run, the customer's. In a rerun the list may differ, and the item be someone else's."""
        steps = {path for path, _ in self._steps}
        items = set(map(item_of, steps))
        self._items = dict.fromkeys(self._levels[0], items)
        if not (reruns := self._items.keys() - {self.holder}):
            return
        same, unsure = set[str](), set[str]()
        async for at, child in copies.children(self.storage, self.holder):
            if item_of(at) in items and (child in self.theirs or not await self._is_anothers(child)):
                match = await counterparts.of(child)
                same.update(match.same)
                unsure.update(match.unsure)
        nodes = {node_of(path) for path in steps}
        for run in reruns:
            found, doubted, of_others = set[Path](), set[Path](), set[Path]()
            async for path, _, (other, kind) in links(self.storage, run):
                if other in same or (other in self.theirs and node_of(path) in nodes):
                    found.add(item_of(path))
                elif node_of(path) in nodes and await self._is_anothers(other):
                    of_others.add(item_of(path))
                elif kind is Kind.CHILD and other not in self.theirs:
                    doubted.add(item_of(path))
            # An item that started nothing has only its position to go by, unless theirs is elsewhere.
            self._items[run] = (found if len(found) >= len(items) else found | (items - doubted)) - of_others
            self.unsure |= {
                other
                async for at, other in copies.children(self.storage, run)
                if other in unsure and other not in self.theirs and item_of(at) not in found | of_others
            }

    async def _is_anothers(self, run: str) -> bool:
        return isinstance(await customer_of(self.storage, self.by, run, self.runs), Labels)

    async def _find_helpers(self) -> None:
        """The children that were started in their items and are nobody else's, with their own."""
        children, items = partial(copies.children, self.storage), self._items
        started = [child for run in items async for at, child in children(run) if _within(at, items[run])]
        above = set(self.runs)
        for run in started:
            if run in self.theirs:
                continue
            if not isinstance(customer := await customer_of(self.storage, self.by, run, above), Labels):
                self._helpers[run] = customer is not None
                started += [child async for _, child in children(run)]
        self.runs += self._helpers

    async def _take_items(self) -> None:
        """A step's own payload is missed only in the holder: where the step was theirs, that is one too."""
        paths, bare = {path for path, _ in self._steps}, dict[str, Summary]()
        for run, items in self._items.items():
            traced = await erasure.traced_entries(self.storage, run)
            async for piece in self.storage.pieces(run):
                for body, payload in piece.bodies():
                    if not body.payload_hash or not _within(body.path, items):
                        continue
                    if payload is not None:
                        self._take(run, body.seq, payload)
                    elif body.seq in traced:
                        continue
                    elif run == self.holder and (source := self._steps.get((body.path, body.attempt))):
                        bare[source.id] = source
                        self._traced[run].add(body.seq)
                    elif body.path not in paths:
                        raise _Lost
        for source in bare.values():
            await self._trace_source(source)

    async def _trace_source(self, source: Summary) -> None:
        """It has the values that its step had."""
        kinds = copies.OF_A_CHILD if source.parent == self.holder else copies.OF_A_SENDER
        async for piece in self.storage.pieces(source.id):
            for body, payload in piece.bodies():
                if body.payload_hash and body.kind in kinds:
                    if payload is None:
                        raise _Lost
                    add_values(self._values, payload[SALT_SIZE:])

    async def _take_helpers(self) -> None:
        for run, is_erased in self._helpers.items():
            traced = await erasure.traced_entries(self.storage, run)
            async for piece in self.storage.pieces(run):
                for body, payload in piece.bodies():
                    if payload is not None:
                        self._take(run, body.seq, payload)
                    elif body.payload_hash and not is_erased and body.seq not in traced:
                        raise _Lost

    def _take(self, run: str, seq: int, payload: bytes) -> None:
        add_values(self._values, payload[SALT_SIZE:])
        self._chosen[run].add(seq)
        self._traced[run].add(seq)

    async def _take_copies(self, others: OtherItems, values: Collection[bytes]) -> set[bytes]:
        """Gives the values that are to be traced next, or more widely than before."""
        needles, new = _Needles(values), set[bytes]()
        async for piece in self.storage.pieces_of(self.runs):
            chosen = self._chosen[piece.run]
            for body, payload in piece.bodies():
                if payload is None or body.seq in chosen:
                    continue
                # A rerun's table has the results of the steps in its children too, which no value leads to.
                if body.kind is Kind.SUBSTITUTES:
                    chosen.add(body.seq)
                elif owners := await self._copy(others, needles, piece.run, body.path, payload[SALT_SIZE:]):
                    chosen.add(body.seq)
                    if owners.customers:
                        self._traced[piece.run].add(body.seq)
                        new.update(self._add_others(payload[SALT_SIZE:], owners.customers))
        return new

    def _add_others(self, json: bytes, customers: frozenset[Customer]) -> Iterator[bytes]:
        for value in values_in(json) - self._values:
            known = self._of_others.get(value)
            if known is None or (known and not customers <= known):
                # One that several items had is sought in all, as the customer's are.
                self._of_others[value] = customers if known is None else frozenset()
                yield value

    async def _copy(
        self, others: OtherItems, needles: _Needles, run: str, step: Path, data: bytes
    ) -> Owners | None:
        """The owners of the step, if this payload or log of it has to go."""
        if not (found := needles.found_in(data)):
            return None
        owners = await others.owners(run, step)
        for needle in found:
            whose = self._of_others.get(needle)
            goes_with_them = whose and whose <= owners.customers
            if not goes_with_them and _stands_outside(needle, data, owners.kept):
                return owners
        return None
