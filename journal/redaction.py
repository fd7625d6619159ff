"""Choosing the payloads of a run and its children that are to be left out."""

from bisect import bisect_left
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.journal import entries
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.entries import Body
from cellmesh.journal.pieces import Journal
from cellmesh.journal.private_details import SEPARATOR
from cellmesh.journal.records import Path, path_text

MIN_COPY_LENGTH = 4
"""A shorter text or number would be found by chance in almost any payload."""
MAX_COPIED_VALUES = 2_000


class Choice(Struct, frozen=True, kw_only=True):
    everything: bool = False
    entries: Sequence[int] = ()
    """Of the first run."""
    nodes: Sequence[str] = ()
    """Ids or paths, in any of the runs. A node includes its body."""
    texts: Sequence[str] = ()
    copies: bool = False
    """Also every payload that repeats a text or number from the others, as later inputs often do."""

    def __bool__(self) -> bool:
        return bool(self.everything or self.entries or self.nodes or self.texts)


class Selection(Struct, frozen=True):
    runs: list[str]
    """All that were looked at."""
    entries: dict[str, list[int]]
    """By run, the entries whose payloads go, in order."""
    fixed: list[str]
    """The runs in which one of the texts is also in an entry's body or a document, and so stays."""
    needles: frozenset[bytes] = frozenset()
    """The texts and copies that were looked for, as JSON spells them."""

    def matches(self, text: str) -> bool:
        """For what is kept beside the payloads, such as a log. It may quote JSON, or have the plain text."""
        return _holds(_spelt(text), self.needles) or _holds(text.encode(errors="replace"), self.needles)

    def applied(self, piece: Journal) -> Journal:
        chosen, seqs = self.entries.get(piece.run, []), piece.seqs
        return piece.redacting(set(chosen[bisect_left(chosen, seqs.start) : bisect_left(chosen, seqs.stop)]))


async def select(read: Callable[[], AsyncIterable[Journal]], choice: Choice) -> Selection:
    """`read` gives the pieces of some runs, and is called a second time to trace copies.

    Raises `Malformed` if a part of the choice names nothing, which is most likely a slip.
    """
    if "" in choice.texts:
        raise Malformed("the text to redact is empty: give the text, or choose everything")
    needles, values = {_spelt(text) for text in choice.texts}, set[bytes]()
    seqs, nodes = set(choice.entries), set(choice.nodes)
    unseen_seqs, unseen_nodes = set(seqs), set(nodes)
    chosen: dict[str, set[int]] = {}
    fixed: dict[str, None] = {}
    async for piece in read():
        picked = chosen.setdefault(piece.run, set())
        for body, json in _payloads(piece):
            by_seq = seqs & {body.seq} if len(chosen) == 1 else set()
            by_node = nodes.intersection(step_names(body.path)) if nodes else set()
            unseen_seqs -= by_seq
            unseen_nodes -= by_node
            if json and (choice.everything or by_seq or by_node or _holds(json, needles)):
                picked.add(body.seq)
                if choice.copies and not choice.everything:
                    _add_values(values, json)
        if _fixed(piece, choice.texts):
            fixed[piece.run] = None
    if unseen_seqs:
        raise Malformed(
            f"entry {min(unseen_seqs)} has no payload to redact: `cellmesh journal` lists the entries"
        )
    if unseen_nodes:
        raise Malformed(f"no step {min(unseen_nodes)!r} has a payload: `cellmesh journal` lists the steps")
    if values:
        async for piece in read():
            copies = (body.seq for body, json in _payloads(piece) if _holds(json, values))
            chosen.setdefault(piece.run, set()).update(copies)
    in_order = {run: sorted(picked) for run, picked in chosen.items() if picked}
    return Selection(list(chosen), in_order, list(fixed), frozenset(needles | values))


def _payloads(piece: Journal) -> Iterator[tuple[Body, bytes]]:
    """One that is already redacted is empty."""
    for body, salted in piece.bodies():
        if body.payload_hash is not None:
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


def _holds(data: bytes, needles: Iterable[bytes]) -> bool:
    return any(needle in data for needle in needles)


def _add_values(found: set[bytes], payload: bytes) -> None:
    pending: list[Any] = [msgspec.json.decode(part) for part in payload.split(SEPARATOR)]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif type(value) in (str, int, float) and len(spelt := _spelt(value)) >= MIN_COPY_LENGTH:
            found.add(spelt)
    if len(found) > MAX_COPIED_VALUES:
        raise Malformed(
            f"the chosen payloads hold {len(found):,} values or more, and copies are traced for at most "
            f"{MAX_COPIED_VALUES:,}: name the texts that matter, or redact everything"
        )


def _fixed(journal: Journal, texts: Sequence[str]) -> bool:
    if not texts:
        return False
    needles = {form for text in texts for form in (_spelt(text), text.encode(errors="replace"))}
    pinned = {address for data, _ in journal.entries for address in entries.decode(data).objects}
    kept = [data for data, _ in journal.entries] + [journal.objects.get(address, b"") for address in pinned]
    return any(_holds(data, needles) for data in kept)
