"""The ladder's choice for one need, kept in order as loads change, so that a step looks at few cells."""

from bisect import bisect_left
from collections import Counter
from functools import partial
from typing import Any

from cellmesh.placement.ladder import Candidate, Choice, decisive, preference

RANKED_IN_JOURNAL = 3


class Ranking:
    def __init__(self, choice: Choice, home: str, batch: int) -> None:
        self.need = choice.need
        self._preference = partial(preference, choice.need, home=home, batch=batch)
        self.ranked = sorted(choice.ranked, key=self._preference)
        self._order = list(map(self._preference, self.ranked))
        self._by_name = {cell.name: key for cell, key in zip(self.ranked, self._order, strict=True)}
        self._excluded = dict(Counter(rung.value for rung in choice.excluded.values()))

    def move(self, cell: Candidate) -> None:
        """Nothing about the cell has changed but its load."""
        if (old := self._by_name.get(cell.name)) is None:
            return
        at = bisect_left(self._order, old)
        del self._order[at], self.ranked[at]
        new = self._by_name[cell.name] = self._preference(cell)
        self._order.insert(at := bisect_left(self._order, new), new)
        self.ranked.insert(at, cell)

    def reasons(self) -> dict[str, Any]:
        """For the `executing` entry of a step that goes to the first cell."""
        reasons: dict[str, Any] = {}
        if len(self.ranked) > 1:
            reasons["ranked"] = [cell.name for cell in self.ranked[:RANKED_IN_JOURNAL]]
            if (rung := decisive(self._order[0], self._order[1])) is not None:
                reasons["decided_by"] = rung.value
        if self._excluded:
            reasons["excluded"] = self._excluded
        return reasons
