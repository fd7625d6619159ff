"""The admin records around each run, as rules read them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, itemgetter

from cellmesh.coordinator.audit.controls.facts import Facts
from cellmesh.coordinator.audit.controls.names import Admin, Fields, timestamp
from cellmesh.dsl.expr.kinds import Unknown
from cellmesh.journal.admin import Act, AdminRecord

_TIME = itemgetter("time")


class AdminTimes:
    def __init__(self, records: Sequence[AdminRecord], is_whole: bool) -> None:
        self._is_whole = is_whole
        self._kept_from = min((each.time for each in records if each.act is Act.UPGRADE), default=None)
        self._by_tenant: dict[str | None, list[Fields]] = defaultdict(list)
        for record in sorted(records, key=attrgetter("time")):
            fields = {name: getattr(record, name) for name in Admin.__annotations__}
            self._by_tenant[record.tenant].append(
                fields | {"act": record.act.value, "time": timestamp(record.time)}
            )

    def around(self, run: Facts, within: int) -> list[Fields] | Unknown:
        """Those of its tenant and of the whole mesh, by time. A live run gets all the later ones."""
        if not self._is_whole:
            return Unknown("the export's admin records are not those of its ledger")
        begin = run.earliest - within
        if run.origin.format == 1 or (self._kept_from is not None and begin < self._kept_from):
            return Unknown("the mesh kept no admin records for some of that time, before its upgrade")
        found = []
        for tenant in (None, run.origin.tenant):
            records = self._by_tenant.get(tenant, [])
            first, last = bisect_left(records, timestamp(max(begin, 0)), key=_TIME), len(records)
            if run.ended is not None:
                last = bisect_right(records, timestamp(run.latest + within), key=_TIME)
            found += records[first:last]
        return sorted(found, key=lambda record: record["time"].nanos)
