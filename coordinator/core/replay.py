"""Build a run's state from its journal, checking that each entry follows from those before it."""

from collections import deque

from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.zones import Zone
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.formats import Format
from cellmesh.dsl.values import NotJson, decode, encode
from cellmesh.executors.machine import Declined
from cellmesh.journal.records import Kind, Record, path_text


class Divergence(Exception):
    """An entry that the document and the entries before it do not lead to."""


class Replay:
    def __init__(self, run: str, plan: Plan, start: Record, saved: bytes | None = None) -> None:
        """With `saved` it goes on from the entries that led to that state."""
        if Origin.of(start).digest != plan.workflow.digest:
            raise Divergence("the start names another document")
        self.run = Run(run, plan, start, saved)
        self.run.zones.replaying = True
        self.run.take_records()
        self._derived: deque[Record] = deque()

    def expected(self) -> Record | None:
        """The record that must come next, or None if the next one comes from outside.

        It works ahead, so a `zone` entry that is next must be fed first.
        """
        while not self._derived:
            more = self.run.advance(1)
            self._derived.extend(self.run.take_records())
            if not more:
                break
        return self._derived[0] if self._derived else None

    def feed(self, record: Record) -> None:
        """Take the next entry after the start."""
        if record.kind is Kind.TAKEOVER:
            return
        if record.kind is Kind.ZONE and self._is_new_zone(record):
            return
        if (expected := self.expected()) is None:
            try:
                self.run.apply(record)
            except Declined as refusal:
                raise Divergence(f"{_title(record)} cannot be accepted: {refusal}") from None
            self._derived.extend(self.run.take_records()[1:])
        elif difference := _difference(expected, record, self.run.origin.format):
            raise Divergence(difference)
        else:
            self._derived.popleft()

    def _is_new_zone(self, record: Record) -> bool:
        try:
            zone = Zone.of(record)
        except Declined as refusal:
            raise Divergence(f"{_title(record)} cannot be accepted: {refusal}") from None
        return self.run.zones.recorded.setdefault(zone.name, zone) is zone

    def resume(self) -> Run:
        """The run, holding whatever follows from the journal but did not reach it before a crash."""
        self.run.hand_over(self._derived)
        self._derived.clear()
        self.run.zones.replaying = False
        return self.run


def _difference(expected: Record, found: Record, format: Format) -> str | None:
    if (expected.kind, expected.path, expected.outcome) != (found.kind, found.path, found.outcome):
        return f"the document leads to {_title(expected)}, not {_title(found)}"
    for field in ("attempt", "time", "cell", "detail", "proof", "objects"):
        if (getattr(expected, field) or None) != (getattr(found, field) or None):
            return f"the {field} of {_title(found)} is not the one that the document leads to"
    if expected.payload != found.payload and (format > 1 or expected.payload != _respelt(found.payload)):
        return f"the payload of {_title(found)} is not the one that the document leads to"
    return None


def _respelt(payload: bytes | None) -> bytes | None:
    """Format 1 allowed releases of the JSON library that spell some numbers in another way."""
    try:
        return payload and encode(decode(payload))
    except NotJson:
        return payload


def _title(record: Record) -> str:
    outcome = f" ({record.outcome})" if record.outcome else ""
    return f"`{record.kind}`{outcome}" + (f" of {path_text(record.path)!r}" if record.path else "")
