"""Which cells may have a step, in the ladder's order. An order is kept until more than loads has changed."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from cellmesh.cell.home.service_folder import FolderId
from cellmesh.cell.worker.handles import WorkerHandle
from cellmesh.cell.worker.members import Member
from cellmesh.placement.ladder import Candidate, Choice, Requirements, Rung, choose
from cellmesh.placement.ranking import Ranking

KEPT_RANKINGS = 1_000
AVOID_SECONDS = 300.0
"""Several of a step's longest pauses, so that the other cells get their turns."""


class Cells:
    """The cells for one need, as of the change with the number `seen`."""

    def __init__(self, choice: Choice, ranking: Ranking, handles: dict[str, WorkerHandle], seen: int) -> None:
        self.ranking, self.summary = ranking, choice.summary
        self.handles, self.seen = handles, seen
        self.equipped = [handles[cell.name] for cell in choice.best_equipped()]
        self.standings: dict[int, tuple[bool, bool, object]] = {}
        """By lease. If one changes, they are all ranked again."""


def _standing(cell: WorkerHandle, need: Requirements) -> tuple[bool, bool, object]:
    """Whether it is willing, whether it is reachable, and its folders."""
    return not (cell.member.draining or cell.refuses(need)), cell.reachable, cell.member.folders


class Rankings:
    def __init__(
        self,
        own: WorkerHandle,
        handles: dict[int, WorkerHandle],
        reserved: Counter[int],
        levels: Sequence[str],
        changed: Callable[[], None],
    ) -> None:
        """`handles` and `reserved` are by lease. `changed` is called when steps may have other cells now."""
        self._own, self._handles, self._reserved = own, handles, reserved
        self._levels, self._changed = levels, changed
        self.known: list[Candidate] = []
        """Every cell as it last joined, live or not."""
        self._avoided: dict[Requirements, set[int]] = {}
        """The leases of the cells that could not start a step with the need."""
        self._folder: FolderId | None = None
        """The one that has the built-in database and bucket, as far as is known here."""
        self._cells: dict[tuple[Requirements, int], Cells] = {}
        """By need and size of batch."""
        self._changes = 0
        self._touched: OrderedDict[int, int] = OrderedDict()
        """By lease and in order, the number of each cell's last change."""

    def touch(self, lease: int) -> None:
        """A cell's load has changed, or whether it is willing or reachable."""
        self._changes += 1
        self._touched[lease] = self._changes
        self._touched.move_to_end(lease)

    def clear(self) -> None:
        self._cells.clear()
        self._touched.clear()

    def avoid(self, lease: int, need: Requirements) -> None:
        """For a while, such steps go to the other cells that fit. When all have failed, it begins anew."""

        def forget() -> None:
            del self._avoided[need]
            self.clear()
            self._changed()

        if need not in self._avoided:
            asyncio.get_running_loop().call_later(AVOID_SECONDS, forget)
        self._avoided.setdefault(need, set()).add(lease)
        self.clear()

    def prefer_folder(self, folder: FolderId | None) -> None:
        self._folder = folder
        self.clear()
        self._changed()

    def of(self, need: Requirements, batch: int = 1) -> Cells:
        """Only the cells that have changed since the last time are looked at again."""
        key = need, batch
        if (cells := self._cells.get(key)) is not None and self._catch_up(cells, need):
            return cells
        self._cells.pop(key, None)
        choice, handles = self._choose(need)
        cells = Cells(choice, Ranking(choice, self._own.member.name, batch), handles, self._changes)
        # What happens to a step that no live cell allows depends on the absent ones too.
        if choice.need is need and (choice.ranked or Rung.ALLOW not in choice.excluded.values()):
            if len(self._cells) >= KEPT_RANKINGS:
                del self._cells[next(iter(self._cells))]
            cells.standings = {lease: _standing(cell, need) for lease, cell in self._handles.items()}
            self._cells[key] = cells
        return cells

    def _catch_up(self, cells: Cells, need: Requirements) -> bool:
        """False if more than loads has changed."""
        self.touch(self._own.member.lease)  # Peers change its load too.
        for lease, change in reversed(self._touched.items()):
            if change <= cells.seen:
                break
            if (cell := self._handles.get(lease)) is None:
                continue
            if _standing(cell, need) != cells.standings.get(lease):
                return False
            if cells.handles.get(cell.member.name) is cell:
                cells.ranking.move(cell.candidate(self._reserved[lease]))
        cells.seen = self._changes
        return True

    def _choose(self, need: Requirements) -> tuple[Choice, dict[str, WorkerHandle]]:
        """A cell that only the store can reach gets a job only if no other is as well equipped for it."""
        home = self._own.member.name
        willing = (cell for cell in self._handles.values() if _standing(cell, need)[0])
        handles = {cell.member.name: cell for cell in willing} | {home: self._own}
        cells = [cell.candidate(self._reserved[cell.member.lease]) for cell in handles.values()]

        def narrowed(keeps: Callable[[WorkerHandle], bool]) -> list[Candidate]:
            """Empty unless one of them fits."""
            kept = [cell for cell in cells if keeps(handles[cell.name])]
            return kept if len(kept) == len(cells) or choose(need, kept, self._levels).ranked else []

        # If no holder fits, another cell gets the step, and says in the journal why it cannot start.
        cells = narrowed(lambda cell: self._has_folder(cell.member, need.offer)) or cells
        avoided = self._avoided.get(need, set())
        if not (others := narrowed(lambda cell: cell.member.lease not in avoided)):
            avoided.clear()
        cells = others or cells
        choice = choose(need, cells, self._levels, home)
        forbidden = not choice.ranked and Rung.ALLOW in choice.excluded.values()
        if forbidden and not choose(need, self.known, self._levels).ranked:
            # No cell that allows it is merely away, so one that forbids it gets the job, and refuses it.
            need = need.asked_by(None)
            choice = choose(need, cells, self._levels, home)
        near = [cell for cell in cells if handles[cell.name].reachable]
        if len(near) < len(cells) and any(handles[cell.name].reachable for cell in choice.best_equipped()):
            choice = choose(need, near, self._levels, home)
        return choice, handles

    def _has_folder(self, member: Member, offer: str | None) -> bool:
        """Until one is claimed, any that peers can reach will do. The cell checks before it opens a file."""
        if offer is None or offer not in member.folders:
            return True
        if self._folder is None:
            return member.url is not None and member.folders[offer] is not None
        return member.folders[offer] == self._folder
