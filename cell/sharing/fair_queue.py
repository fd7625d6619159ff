"""Who goes next: the tenant that holds least, then its run that holds least, then the longest wait."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, count, islice, zip_longest
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")

Party: TypeAlias = tuple[str, str]
"""A tenant and one of its topmost runs, which stands for its children too."""
Rank: TypeAlias = tuple[int, int, int, int]
"""What a tenant holds and when it was last served, then the same for a run. The lowest goes first."""

ALL_RUNS = ""
"""In place of a run, the tenant as a whole."""

_turns = count(1)


class Holdings:
    """How much of one thing, such as a cell's slots, each run and each tenant has."""

    __slots__ = ("counts", "elsewhere")

    def __init__(self) -> None:
        self.counts: dict[Party, int] = {}
        self.elsewhere: dict[Party, int] = {}
        """What other coordinators hold, as a peer last reported it."""

    def add(self, party: Party, number: int = 1) -> None:
        counts, tenant = self.counts, (party[0], ALL_RUNS)
        if total := counts.pop(party, 0) + number:
            counts[party] = total
        if total := counts.pop(tenant, 0) + number:
            counts[tenant] = total

    def of(self, tenant: str, run: str = ALL_RUNS) -> int:
        return self.counts.get((tenant, run), 0) + self.elsewhere.get((tenant, run), 0)


class _Run(Generic[T]):
    __slots__ = ("items", "turn")

    def __init__(self) -> None:
        self.items: OrderedDict[T, None] = OrderedDict()
        self.turn = next(_turns)


class FairQueue(Generic[T]):
    """Within a run, items keep the order in which they came."""

    def __init__(self, served: dict[str, int]) -> None:
        """`served` has each tenant's last turn. Queues that compete for the same thing share it."""
        self._served = served
        self._tenants: dict[str, OrderedDict[str, _Run[T]]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[T]:
        return (item for runs in self._tenants.values() for run in runs.values() for item in run.items)

    def items(self, party: Party) -> Iterator[T]:
        run = self._run(party)
        return iter(run.items if run else ())

    def add(self, party: Party, item: T) -> bool:
        """True if the run had nothing waiting."""
        if (run := self._run(party)) is None:
            run = self._tenants.setdefault(party[0], OrderedDict())[party[1]] = _Run()
        run.items[item] = None
        self._size += 1
        return len(run.items) == 1

    def remove(self, party: Party, item: T) -> bool:
        """False if it was not waiting."""
        if (run := self._run(party)) is None or item not in run.items:
            return False
        del run.items[item]
        self._size -= 1
        if not run.items:
            runs = self._tenants[party[0]]
            del runs[party[1]]
            if not runs:
                del self._tenants[party[0]]
        return True

    def count_turn(self, party: Party) -> None:
        """The run and its tenant have been served, so they go behind their equals."""
        self._served[party[0]] = turn = next(_turns)
        if (run := self._run(party)) is not None:
            run.turn = turn
            self._tenants[party[0]].move_to_end(party[1])

    def first(self, held: Holdings) -> tuple[Rank, T]:
        """The item to serve next. The queue must not be empty."""
        lead, tenant = min(((held.of(name), self._served.get(name, 0)), name) for name in self._tenants)
        runs = iter(self._tenants[tenant].items())
        name, best = next(runs)
        fewest = held.of(tenant, name)
        # It stops at a run that holds nothing, so it passes no more runs than there are holders.
        while fewest and (other := next(runs, None)):
            if (holds := held.of(tenant, other[0])) < fewest:
                fewest, best = holds, other[1]
        return (*lead, fewest, best.turn), next(iter(best.items))

    def front(self, most: int) -> dict[Party, int]:
        """The runs that have waited longest, taken from each tenant in turn, with their numbers of items."""
        tenants = sorted(self._tenants, key=lambda name: self._served.get(name, 0))[:most]
        columns = [zip([name] * most, self._tenants[name], strict=False) for name in tenants]
        parties = islice(filter(None, chain.from_iterable(zip_longest(*columns))), most)
        return {(tenant, run): len(self._tenants[tenant][run].items) for tenant, run in parties}

    def _run(self, party: Party) -> _Run[T] | None:
        runs = self._tenants.get(party[0])
        return None if runs is None else runs.get(party[1])
