"""Choosing the payloads of a run and its children that are to be left out."""

from bisect import bisect_left
from collections.abc import AsyncIterable, Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.journal import entries
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.entries import Body
from cellmesh.journal.pieces import Journal
from cellmesh.journal.private_details import SEPARATOR
from cellmesh.journal.records import Kind, Path, path_text

MIN_COPY_LENGTH = 4
"""A shorter text or number would be found by chance in almost any payload. Such a text is sought whole."""
MAX_COPIED_VALUES = 2_000


class TooManyValues(Malformed):
    """To trace as copies."""


class Choice(Struct, frozen=True, kw_only=True):
    everything: bool = False
    entries: Sequence[int] = ()
    """Of the first run."""
    nodes: Sequence[str] = ()
    """Ids or paths, in any of the runs. A node includes its body."""
    texts: Sequence[str] = ()
    copies: bool | None = None
    """Also every payload that repeats a value from the others. None: from those of `entries` and `nodes`."""

    def __bool__(self) -> bool:
        return bool(self.everything or self.entries or self.nodes or self.texts)


class Selection(Struct, frozen=True):
    runs: list[str]
    """All whose payloads were looked at, and not only a table."""
    entries: dict[str, list[int]]
    """By run, the entries whose payloads go, in order. The runs that copies were traced from come first."""
    fixed: list[str]
    """The runs in which one of the texts is also in an entry's body or a document, and so stays."""
    needles: frozenset[bytes] = frozenset()
    """The texts and copies that were looked for, as JSON spells them."""

    def matches(self, text: str) -> bool:
        return any(_holds(each, self.needles) for each in spellings(text))

    def applied(self, piece: Journal) -> Journal:
        chosen, seqs = self.entries.get(piece.run, []), piece.seqs
        return piece.redacting(set(chosen[bisect_left(chosen, seqs.start) : bisect_left(chosen, seqs.stop)]))


class _Reused(Struct, array_like=True):
    path: Path


class _Table(Struct):
    """The parts of a rerun's table that are copies of payloads. Its paths go through children."""

    results: list[_Reused] = []
    timeouts: list[_Reused] = []
    variables: list[_Reused] = []

    def copies(self, places: Container[Path | Kind]) -> bool:
        paths = (each.path for each in (*self.results, *self.timeouts, *self.variables))
        return (bool(self.variables) and Kind.VARIABLE in places) or any(
            path[depth:] in places for path in paths for depth in range(len(path))
        )


async def select(
    read: Callable[[], AsyncIterable[Journal]],
    choice: Choice,
    alike: Container[str] = (),
    above: Container[str] = (),
) -> Selection:
    """`read` gives the pieces of some runs, and is called a second time to trace copies.

    The runs in `alike` take the place of the first in reruns, so there an entry of the choice stands for
    its step. Of those in `above`, only the table of reused results is looked at.

    Raises `Malformed` if a part of the choice names nothing, which is most likely a slip.
    """
    if "" in choice.texts:
        raise Malformed("the text to redact is empty: give the text, or choose everything")
    search = _Search(choice, alike, above)
    async for piece in read():
        search.look_at(piece)
    search.finish()
    chosen, values = search.chosen, search.values
    if values:
        async for piece in read():
            chosen.setdefault(piece.run, set()).update(holding(piece, values, piece.run in above))
    in_order = {run: sorted(chosen[run]) for run in search.sources | chosen if chosen[run]}
    runs = [run for run in chosen if run not in above]
    return Selection(runs, in_order, list(search.fixed), frozenset(search.needles | values))


def holding(piece: Journal, needles: Collection[bytes], only_table: bool = False) -> list[int]:
    """The entries whose payloads hold any of a selection's needles."""
    return [body.seq for body, json in _payloads(piece, only_table) if _holds(json, needles)]


class _Search:
    """The first reading, which finds what the choice names and the values to trace."""

    def __init__(self, choice: Choice, alike: Container[str], above: Container[str]) -> None:
        self._choice, self._alike, self._above = choice, alike, above
        self.needles, self.values = {_spelt(text) for text in choice.texts}, set[bytes]()
        self.chosen: dict[str, set[int]] = {}
        self.fixed: dict[str, None] = {}
        self.sources: dict[str, None] = {}
        self._nodes = set(choice.nodes)
        self._unseen_seqs, self._unseen_nodes = set(choice.entries), set(choice.nodes)
        self._places, self._places_by_seq = set[Path | Kind](), set[Path | Kind]()
        """Of the entries that are named. A place is an entry's step, or its kind if it has none."""
        self._tables: dict[tuple[str, int], _Table] = {}

    def look_at(self, piece: Journal) -> None:
        choice, picked = self._choice, self.chosen.setdefault(piece.run, set())
        for body, json in _payloads(piece, piece.run in self._above):
            named, is_table = self._names(piece.run, body), body.kind is Kind.SUBSTITUTES
            if json and (named or _holds(json, self.needles)):
                picked.add(body.seq)
                # A table has the results of every step, and the rest of those were not chosen.
                is_source = choice.copies is not False if named else choice.copies and not is_table
                if is_source and not choice.everything:
                    self.sources[piece.run] = None
                    add_values(self.values, json)
            elif json and is_table:
                self._tables[piece.run, body.seq] = _table(json)
        if piece.run not in self._above and _fixed(piece, choice.texts):
            self.fixed[piece.run] = None

    def finish(self) -> None:
        if seqs := self._unseen_seqs:
            hint = "`cellmesh journal` lists the entries"
            raise Malformed(f"entry {min(seqs)} has no payload to redact: {hint}")
        if nodes := self._unseen_nodes:
            raise Malformed(f"no step {min(nodes)!r} has a payload: `cellmesh journal` lists the steps")
        for (run, seq), table in self._tables.items():
            if table.copies(self._places):
                self.chosen[run].add(seq)

    def _names(self, run: str, body: Body) -> bool:
        place = body.path or body.kind
        by_node = self._nodes.intersection(step_names(body.path)) if self._nodes else set()
        self._unseen_nodes -= by_node
        if len(self.chosen) == 1 and body.seq in self._unseen_seqs:
            self._unseen_seqs.remove(body.seq)
            self._places_by_seq.add(place)
        elif not (
            by_node
            or (self._choice.everything and run not in self._above)
            or (run in self._alike and place in self._places_by_seq)
        ):
            return False
        if self._above or not self._choice.everything:  # Else no table is left to need it.
            self._places.add(place)
        return True


def _table(json: bytes) -> _Table:
    try:
        return msgspec.json.decode(json.partition(SEPARATOR)[0], type=_Table)
    except ValueError as error:
        raise Malformed(f"a rerun's table of reused results cannot be read: {error}") from None


def _payloads(piece: Journal, only_table: bool) -> Iterator[tuple[Body, bytes]]:
    """One that is already redacted is empty."""
    for body, salted in piece.bodies():
        if body.payload_hash is not None and (body.kind is Kind.SUBSTITUTES or not only_table):
            yield body, (salted or b"")[SALT_SIZE:]


def step_names(path: Path) -> Iterator[str]:
    """What a user may call a step: the ids and paths of its node and of those around it."""
    for depth, (node, _) in enumerate(path):
        yield node
        yield path_text(path[: depth + 1])
        yield path_text((*path[:depth], (node, None)))


def _spelt(value: str | float) -> bytes:
    """As it stands inside a payload."""
    if isinstance(value, str):
        return msgspec.json.encode(value.encode(errors="replace").decode())[1:-1]
    return msgspec.json.encode(value)


def spellings(text: str) -> set[bytes]:
    """Of what is kept beside the payloads, such as a log. It may quote JSON, or have the plain text."""
    return {_spelt(text), text.encode(errors="replace")}


def _holds(data: bytes, needles: Iterable[bytes]) -> bool:
    return any(needle in data for needle in needles)


def values_in(payload: bytes) -> set[bytes]:
    """As needles. The payload has no salt."""
    found = set[bytes]()
    for part in payload.split(SEPARATOR):
        pending: list[Any] = [msgspec.json.decode(part)]
        values = set()
        while pending:
            value = pending.pop()
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
            elif type(value) in (str, int, float) and len(spelt := _spelt(value)) >= MIN_COPY_LENGTH:
                values.add(spelt)
            elif isinstance(value, str) and value:
                values.add(b'"%s"' % _spelt(value))
        # An object or a list of nothing but small numbers can still be passed on whole.
        if not values and part.startswith((b"{", b"[")) and len(part) > MIN_COPY_LENGTH:
            values.add(part)
        found |= values
    return found


def add_values(found: set[bytes], payload: bytes) -> None:
    """Raises `TooManyValues`."""
    found |= values_in(payload)
    if len(found) > MAX_COPIED_VALUES:
        raise TooManyValues(
            f"the chosen payloads hold {len(found):,} values or more, and copies are traced for at most "
            f"{MAX_COPIED_VALUES:,}: name the texts that matter, redact everything, or give --no-copies"
        )


def _fixed(journal: Journal, texts: Sequence[str]) -> bool:
    if not texts:
        return False
    needles = {form for text in texts for form in spellings(text)}
    pinned = {address for data, _ in journal.entries for address in entries.decode(data).objects}
    kept = [data for data, _ in journal.entries] + [journal.objects.get(address, b"") for address in pinned]
    return any(_holds(data, needles) for data in kept)
