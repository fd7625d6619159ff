"""Choosing the payloads of a run and its children that are to be left out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.entries import Body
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
    entries: dict[str, list[int]]
    """By run, the entries whose payloads go."""
    fixed: list[str]
    """The runs in which one of the texts is also in an entry's body or a document, and so stays."""
    needles: frozenset[bytes] = frozenset()
    """The texts and copies that were looked for, as JSON spells them."""

    def matches(self, text: str) -> bool:
        """For what is kept beside the payloads, such as a log. It may quote JSON, or have the plain text."""
        return _holds(_spelt(text), self.needles) or _holds(text.encode(errors="replace"), self.needles)

    def applied(self, journal: Journal) -> Journal:
        return journal.redacting(self.entries.get(journal.run, ()))


class _Payload(Struct, frozen=True):
    run: str
    body: Body
    json: bytes


def select(journals: Sequence[Journal], choice: Choice) -> Selection:
    """Raises `Malformed` if a part of the choice names nothing, which is most likely a slip."""
    payloads = [payload for journal in journals for payload in _payloads(journal)]
    if "" in choice.texts:
        raise Malformed("the text to redact is empty: give the text, or choose everything")
    first = {each.body.seq for each in payloads if each.run == journals[0].run}
    if missing := set(choice.entries) - first:
        raise Malformed(
            f"entry {min(missing)} has no payload to redact: `cellmesh journal` lists the entries"
        )
    if missing_nodes := set(choice.nodes) - {
        name for each in payloads for name in step_names(each.body.path)
    }:
        raise Malformed(f"no step {min(missing_nodes)!r} has a payload: `cellmesh journal` lists the steps")

    needles = {_spelt(text) for text in choice.texts}
    picked = [
        each
        for each in payloads
        if choice.everything
        or (each.run == journals[0].run and each.body.seq in choice.entries)
        or not set(choice.nodes).isdisjoint(step_names(each.body.path))
        or _holds(each.json, needles)
    ]
    if choice.copies and not choice.everything:
        needles |= _values(each.json for each in picked)
        places = {(each.run, each.body.seq) for each in picked}
        picked = [
            each for each in payloads if (each.run, each.body.seq) in places or _holds(each.json, needles)
        ]
    chosen: dict[str, list[int]] = {}
    for each in picked:
        if each.json:
            chosen.setdefault(each.run, []).append(each.body.seq)
    fixed = [journal.run for journal in journals if _fixed(journal, choice.texts)]
    return Selection(chosen, fixed, frozenset(needles))


def _payloads(journal: Journal) -> Iterator[_Payload]:
    """One that is already redacted is empty."""
    for data, _ in journal.entries:
        body = entries.decode(data)
        if body.payload_hash is not None:
            yield _Payload(journal.run, body, journal.objects.get(body.payload_hash, b"")[SALT_SIZE:])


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


def _values(payloads: Iterable[bytes]) -> set[bytes]:
    found = set()
    pending: list[Any] = [
        msgspec.json.decode(part) for payload in payloads if payload for part in payload.split(SEPARATOR)
    ]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif type(value) in (str, int, float) and len(spelt := _spelt(value)) >= MIN_COPY_LENGTH:
            found.add(spelt)
    if len(found) > MAX_COPIED_VALUES:
        raise Malformed(
            f"the chosen payloads hold {len(found):,} values, and copies are traced for at most "
            f"{MAX_COPIED_VALUES:,}: name the texts that matter, or redact everything"
        )
    return found


def _fixed(journal: Journal, texts: Sequence[str]) -> bool:
    if not texts:
        return False
    needles = {form for text in texts for form in (_spelt(text), text.encode(errors="replace"))}
    pinned = {address for data, _ in journal.entries for address in entries.decode(data).objects}
    kept = [data for data, _ in journal.entries] + [journal.objects.get(address, b"") for address in pinned]
    return any(_holds(data, needles) for data in kept)
