"""Queueing word for a run's caller, in the commit that makes it true."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.remote_links import Standing
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import Summary, Told
from cellmesh.dsl.values import Json
from cellmesh.journal.encoding import digest
from cellmesh.journal.encryption import Envelope, Keyring, Locked
from cellmesh.journal.store.contract import Item, Put, Write

QUEUES = "notice/"
"""One for each caller. It holds the latest notice of each run, which says all that the earlier ones did."""
TRIGGER = "notice-bell"
"""Written with every notice, so that senders need not watch the queues themselves."""
MAX_VARIABLE_BYTES = 64 * 1024
"""Larger ones are left out of a notice, and its receiver asks for them."""


class Queued(Struct, frozen=True, omit_defaults=True):
    """Stored in an envelope with all but the variables in clear, so that any cell can send the rest."""

    format: Literal[1]
    tenant: str
    caller: str
    standing: Standing
    tries: int = 0
    due: int = 0

    def write(self, keyring: Keyring, level: str | None, key: str) -> Put:
        clear = msgspec.json.encode(replace(self, standing=replace(self.standing, variables=None)))
        return Put(key, keyring.encrypt(level, key, msgspec.json.encode(self), clear))

    @staticmethod
    def read(keyring: Keyring, item: Item) -> "Queued":
        try:
            data = keyring.decrypt(item.key, item.value)
        except Locked:
            data = Envelope.decode(item.value, item.key).clear
        return msgspec.json.decode(data, type=Queued)


def announcement_key(tenant: str, caller: str) -> str:
    """Exists if the caller has done a handshake."""
    return f"announced/{keys.tag(tenant, caller)}"


def queued_key(run: Summary) -> str:
    return f"{QUEUES}{keys.tag(run.tenant, run.caller)}/{run.id}"


def chosen(summary: Summary, variables: Mapping[str, Json]) -> dict[str, Json]:
    return {name: variables[name] for name in summary.notify_variables if name in variables}


class Notices:
    def __init__(self, storage: Storage, run: Run) -> None:
        self._storage, self._run = storage, run
        self._seen: Mapping[str, Json] | None = None
        self._values: str | None = None
        self._fit = True

    async def on(self, summary: Summary) -> tuple[Summary, list[Write]]:
        """The summary as it is to be stored, and a notice if there is a change to tell of."""
        if summary.caller is None or summary.parent is not None:
            return summary, []
        told = summary.told or Told(0, None, None)
        status = summary.status if summary.notify_status or summary.status.final else None
        self._look(summary)
        if (status, self._values) == (told.status, told.values):
            return summary, []
        key = announcement_key(summary.tenant, summary.caller)
        listens = await retrying(lambda: self._storage.store.get(key)) is not None
        if not (listens or summary.notify_status or summary.notify_variables):
            return summary, []
        # The sequence grows with nobody listening too, since it also orders the answers to polls.
        told = Told(told.sequence + 1, status, self._values)
        # Any cell of the caller's mesh may take the post, and only a cleared one asks.
        is_open = self._storage.keyring.rank(summary.level) == 0
        variables = chosen(summary, self._run.variables) if self._fit and is_open else None
        standing = Standing(
            run=summary.id, status=summary.status, sequence=told.sequence, variables=variables
        )
        queued, keyring = Queued(1, summary.tenant, summary.caller, standing), self._storage.keyring
        place = queued_key(summary)
        writes: list[Write] = (
            [queued.write(keyring, summary.level, place), Put(TRIGGER, b"")] if listens else []
        )
        return replace(summary, told=told), writes

    def _look(self, summary: Summary) -> None:
        run = self._run
        if run.variables is not self._seen and (values := chosen(summary, run.variables)):
            data = msgspec.json.encode(values)
            self._values = run.digest("told", digest(data).hex()).hex()[:32]
            self._fit = len(data) <= MAX_VARIABLE_BYTES
        self._seen = run.variables
