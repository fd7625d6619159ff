"""The admin records around each run, as rules read them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, itemgetter

from cellmesh.coordinator.audit.controls.facts import Facts
from cellmesh.coordinator.audit.controls.names import Admin, Fields, timestamp
from cellmesh.dsl.expr.kinds import Unknown
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act, AdminRecord

_TIME, _ORDER = itemgetter(0), itemgetter(1)
_OF_PEOPLE = (Act.ADD_PERSON, Act.CHANGE_PERSON, Act.REMOVE_PERSON, Act.ADOPT, Act.ENROLL)


class AdminTimes:
    def __init__(self, records: Sequence[AdminRecord], is_whole: bool, withholds: bool = False) -> None:
        """A tenant's export `withholds` the keys of people whom the tenant has never listed."""
        self._is_whole = is_whole
        self._named = {each.subject for each in records if each.act in _OF_PEOPLE} if withholds else None
        self._kept_from = min((each.time for each in records if each.act is Act.UPGRADE), default=None)
        self._lost = [(_since(each), each.time) for each in records if each.act is Act.RECOVER]
        self._by_tenant: dict[str | None, list[tuple[int, int, Fields]]] = defaultdict(list)
        """In order of time, each after its time and its `order`."""
        for record in sorted(records, key=attrgetter("time")):
            fields = {name: getattr(record, name) for name in Admin.__annotations__}
            fields |= {"act": record.act.value, "time": timestamp(record.time)}
            self._by_tenant[record.tenant].append((record.time, record.order, fields))

    def around(self, run: Facts, within: int) -> list[Fields] | Unknown:
        """Those of its tenant and of the whole mesh, in order. A live run gets all the later ones."""
        if not self._is_whole:
            return Unknown("the export's admin records are not those of its ledger")
        for vote in run.lists["votes"] if self._named is not None else ():
            if vote["proof"] == Scheme.SIGNATURE and vote["voter"] not in (self._named or ()):
                return Unknown("a voter is not in the tenant's directory, so its export lacks their records")
        begin = run.earliest - within
        if run.origin.format == 1 or (self._kept_from is not None and begin < self._kept_from):
            return Unknown("the mesh kept no admin records for some of that time, before its upgrade")
        end = None if run.ended is None else run.latest + within
        if any(begin <= until and (end is None or since <= end) for since, until in self._lost):
            return Unknown("a restore from a backup lost the admin records of some of that time")
        found = []
        for tenant in (None, run.origin.tenant):
            records = self._by_tenant.get(tenant, [])
            first, last = bisect_left(records, begin, key=_TIME), len(records)
            if end is not None:
                last = bisect_right(records, end, key=_TIME)
            found += records[first:last]
        return [fields for _, _, fields in sorted(found, key=_ORDER)]


def _since(recovery: AdminRecord) -> int:
    """The backup is no older than this."""
    return since if isinstance(since := recovery.detail.get("since"), int) else 0
