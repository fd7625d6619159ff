"""The steps of another coordinator that wait for this cell's slots.

They wait at their coordinator, where no timeout runs. It lists their runs in each request, and those runs
compete with this cell's own. A slot that one of them wins is set aside until the job arrives.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from cellmesh.cell.sharing.fair_queue import ALL_RUNS, FairQueue, Holdings, Party

MAX_LISTED_RUNS = 64
LAPSE_SECONDS = 4.0
"""A coordinator that waits asks again at least every two seconds. One that stops loses its slots."""


class Demand(Struct, frozen=True, omit_defaults=True):
    waiting: Annotated[tuple[tuple[Party, int], ...], Meta(max_length=MAX_LISTED_RUNS)] = ()
    """Runs, each with how many of its steps could use a slot on the receiver."""
    placed: int = 0
    """Steps that are placed on the receiver, and whose jobs are still to be sent."""


class Slots(Protocol):
    """This cell's dispatcher."""

    served: dict[str, int]
    peer_demands: "dict[PeerDemand, None]"

    @property
    def held(self) -> Holdings: ...

    def set_aside(self, number: int) -> None: ...

    def serve(self) -> None: ...


class PeerDemand:
    def __init__(self, dispatcher: Slots, wake: Callable[[], None]) -> None:
        """`wake` is called when a slot has been set aside."""
        self._dispatcher, self._wake = dispatcher, wake
        self.queue: FairQueue[Party] = FairQueue(dispatcher.served)
        self.set_aside: list[Party] = []
        self._held = Holdings()
        self._jobs: dict[bytes, Party] = {}
        self._wanted: dict[Party, int] = {}
        self._room = 0
        """How many more slots the coordinator could use."""
        self._lapse: asyncio.TimerHandle | None = None

    def job_came(self, intent: bytes, party: Party) -> None:
        if intent not in self._jobs:
            self._jobs[intent] = party
            self._count(party, 1)
            if self.set_aside:
                self._give_back(party if party in self.set_aside else self.set_aside[0])

    def job_ended(self, intent: bytes) -> None:
        if (party := self._jobs.pop(intent, None)) is not None:
            self._count(party, -1)

    def update(self, demand: Demand) -> None:
        """Replace what the coordinator waits for. Runs that it listed before keep their turn."""
        if self._lapse is None and not demand.waiting:
            return
        wanted = dict(demand.waiting)
        usable = sum(wanted.values()) + demand.placed
        while len(self.set_aside) > max(usable, 0):
            self._give_back(self.set_aside[-1])
        self._room = usable - len(self.set_aside)
        self._want(wanted if self._room > 0 else {})
        if self._lapse is not None:
            self._lapse.cancel()
            self._lapse = None
        if self._wanted or self.set_aside:
            self._lapse = asyncio.get_running_loop().call_later(LAPSE_SECONDS, self.update, Demand())
        self._dispatcher.serve()

    def grant(self, party: Party) -> None:
        self.set_aside.append(party)
        self._dispatcher.set_aside(1)
        self._count(party, 1)
        self.queue.count_turn(party)
        self._room -= 1
        self._wanted[party] -= 1
        if not self._room or self._wanted[party] <= 0:
            self._want({each: left for each, left in self._wanted.items() if left > 0 and self._room})
        self._wake()

    def held_by_others(self, parties: Iterable[Party]) -> tuple[tuple[Party, int], ...]:
        """What these runs and their tenants hold here through other coordinators."""
        everyone = self._dispatcher.held
        keys = dict.fromkeys(key for party in parties for key in (party, (party[0], ALL_RUNS)))
        return tuple((key, held) for key in keys if (held := everyone.of(*key) - self._held.of(*key)))

    def close(self) -> None:
        """The coordinator's lease has ended."""
        for intent in list(self._jobs):
            self.job_ended(intent)
        self.update(Demand())

    def _want(self, wanted: dict[Party, int]) -> None:
        for party in self._wanted:
            if party not in wanted:
                self.queue.remove(party, party)
        for party in wanted:
            if party not in self._wanted:
                self.queue.add(party, party)
        self._wanted = wanted
        if wanted:
            self._dispatcher.peer_demands[self] = None
        else:
            self._dispatcher.peer_demands.pop(self, None)

    def _give_back(self, party: Party) -> None:
        self.set_aside.remove(party)
        self._dispatcher.set_aside(-1)
        self._count(party, -1)

    def _count(self, party: Party, number: int) -> None:
        self._held.add(party, number)
        self._dispatcher.held.add(party, number)
