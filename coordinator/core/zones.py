"""The rules of the time zones that a run uses are in its journal, so a replay needs none installed.

A zone's first `zone` entry comes before whatever was decided with it, and may come anywhere earlier, since
nothing before it has seen that zone. A later one changes the rules, so it is taken only by a run at rest.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from cellmesh.dsl.expr import zones
from cellmesh.executors.machine import Declined
from cellmesh.journal.records import Kind, Record

MAX_RULES_BYTES = 64 * 1024


class Zone(Struct, frozen=True):
    """The payload of a `zone` entry. Its name may come from the run's data."""

    name: str
    release: str
    rules: Annotated[bytes, Meta(max_length=MAX_RULES_BYTES)]

    @staticmethod
    def installed(name: str) -> "Zone | None":
        rules = zones.installed(name)
        return None if rules is None else Zone(name, zones.installed_release(), rules)

    @staticmethod
    def of(record: Record) -> "Zone":
        """Raises `Declined`."""
        try:
            zone = msgspec.json.decode(record.payload or b"", type=Zone)
            zones.parsed(zone.rules)
        except Exception:  # The reader of TZif documents no errors, and raises many kinds.
            raise Declined("it does not hold the rules of a time zone") from None
        return zone

    def record(self, time: int) -> Record:
        return Record(Kind.ZONE, time, payload=msgspec.json.encode(self))

    def successor(self) -> "Zone | None":
        """Only a later release counts, or cells would undo each other's rules during an upgrade."""
        here = Zone.installed(self.name)
        return here if here and here.release > self.release and here.rules != self.rules else None


class RunZones:
    def __init__(self, recorded: dict[str, Zone], unrecorded: bool) -> None:
        """With `unrecorded`, its journal may be from before zones were recorded."""
        self.recorded, self._unrecorded = recorded, unrecorded
        self.fresh: dict[str, Zone] = {}
        self.replaying = False
        """A zone that the journal lacks was then unknown to its coordinator."""

    def rules(self, name: str) -> bytes | None:
        zone = self.recorded.get(name) or self.fresh.get(name)
        if zone is None and self.replaying:
            return zones.installed(name) if self._unrecorded else None
        if zone is None and (zone := Zone.installed(name)):
            self.fresh[name] = zone
        return None if zone is None else zone.rules

    def announce(self, records: list[Record], time: int) -> list[Record]:
        """Put the zones that these records were the first to need ahead of them."""
        if self.fresh:
            at = sum(record.kind in (Kind.START, Kind.SUBSTITUTES) for record in records[:2])
            records[at:at] = [zone.record(time) for zone in self.fresh.values()]
            self.recorded.update(self.fresh)
            self.fresh.clear()
        return records
