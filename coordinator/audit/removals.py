"""Judging each run that retention removed by the policy and the legal holds that were on record then."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.holds import Hold
from cellmesh.coordinator.core.ids import time_of
from cellmesh.journal.admin import Act, AdminRecord
from cellmesh.journal.ledger import Leaf

DAY = 24 * 60 * 60 * 1000
CLOCK_SLACK = DAY // 24
"""By which the auditor's clock may be behind a cell's."""


class Removed(Struct, frozen=True, gc=False):
    run: str
    time: int
    tenant: str | None
    workflow: str | None
    started: int
    ended: int | None
    """Only `started` is proven, by the run's id. The rest is the word of whoever removed it."""
    judged: bool
    """False for one that format 1 removed, since it recorded no policy."""
    objection: str | None
    """Why it should have been kept."""


class _Windows(Struct, frozen=True):
    finished_run_days: float | None = None


class _Rules(NamedTuple):
    """In force from one record on."""

    leaf: int
    record: str
    days: float | None
    holds: dict[str, Hold]

    def objection(self, run: str, ended: int, removed: int) -> str | None:
        for name, hold in self.holds.items():
            if hold.covers(run):
                return f"the legal hold {name!r} covered it"
        if self.days is None:
            return "the recorded policy kept runs for ever"
        if removed - ended < self.days * DAY - 1:
            age = max(removed - ended, 0) / DAY
            return f"it had ended {age:.3g} days before, and the recorded policy kept runs for {self.days:g}"
        return None


class Removals:
    def __init__(self, now: int | None, is_format_1: bool) -> None:
        self._now, self._is_format_1 = now, is_format_1
        self._leaves: dict[str, tuple[Leaf, int]] = {}

    def see(self, leaf: Leaf, index: int) -> None:
        """Only the first counts: a later leaf cannot excuse it."""
        self._leaves.setdefault(leaf.run, (leaf, index))

    def judged(self, absent: Iterable[str], records: Sequence[AdminRecord]) -> dict[str, Removed]:
        """Those of the `absent` runs that have a removal."""
        history = _history(records)
        places = {rules.record: at for at, rules in enumerate(history)}
        upgrade = next((each.leaf or 0 for each in records if each.act is Act.UPGRADE), 0)
        found = {}
        for run in filter(self._leaves.__contains__, absent):
            leaf, index = self._leaves.pop(run)
            judged = leaf.ended is not None or not (index < upgrade or (self._is_format_1 and not records))
            # While the ledger is behind, a record gets its leaf after the removals that followed it. So
            # those name it, which no removal can do for a record that is yet to be made.
            before = bisect(history, index, key=lambda rules: rules.leaf) - 1
            rules = history[max(before, places.get(leaf.policy or "", 0))]
            objection = self._objection(rules, leaf) if judged else None
            found[run] = Removed(
                run, leaf.time, leaf.tenant, leaf.workflow, time_of(run), leaf.ended, judged, objection
            )
        return found

    def _objection(self, rules: _Rules, leaf: Leaf) -> str | None:
        if self._now is not None and leaf.time > self._now + CLOCK_SLACK:
            return "its removal is dated in the future"
        return rules.objection(leaf.run, max(leaf.ended or 0, time_of(leaf.run)), leaf.time)


def _history(records: Sequence[AdminRecord]) -> list[_Rules]:
    history = [_Rules(-1, "", None, {})]
    for record in records:
        if record.act not in (Act.SET_RETENTION, Act.PLACE_HOLD, Act.LIFT_HOLD):
            continue
        days, holds = history[-1].days, dict(history[-1].holds)
        with suppress(msgspec.ValidationError):
            if record.act is Act.SET_RETENTION:
                days = msgspec.convert(record.detail, _Windows).finished_run_days
            elif record.act is Act.PLACE_HOLD:
                holds[record.subject] = msgspec.convert(record.detail, Hold)
            else:
                holds.pop(record.subject, None)
        history.append(_Rules(record.leaf or 0, record.id, days, holds))
    return history
