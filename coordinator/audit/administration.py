"""Checking an export's admin records against the leaves of its ledger."""

from contextlib import suppress
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.journal import admin
from cellmesh.journal.admin import AdminRecord
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import Malformed

MAX_STRAYS = 1000
"""Records that the ledger does not have. An audit stops at one more."""


class Fault(StrEnum):
    DROPPED = "dropped"
    """The ledger has its leaf, and the export lacks it. A changed record is both this and invented."""
    INVENTED = "invented"
    UNTRUSTED = "untrusted"


class AdminFault(Struct, frozen=True):
    fault: Fault
    leaf: int | None
    message: str


class Administration:
    """It is given every leaf, and then the records."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._leaves: dict[bytes, int] = {}
        self._seen: set[bytes] = set()
        self._records: list[AdminRecord] = []
        self._faults: list[AdminFault] = []
        self._strays = 0

    def expect(self, record_hash: bytes, leaf: int) -> None:
        """Only a record's first leaf counts, so nobody repeats an act by queueing its leaf again."""
        self._leaves.setdefault(record_hash, leaf)

    def take(self, signed: bytes) -> None:
        """Raises `Malformed`."""
        leaf = self._leaves.get(record_hash := admin.hash_of(signed))
        if leaf is None:
            if (strays := self._strays + 1) > MAX_STRAYS:
                raise Malformed(f"the export has over {MAX_STRAYS:,} admin records that its ledger lacks")
            self._strays = strays
            self._faults.append(AdminFault(Fault.INVENTED, None, f"{_named(signed)} is not in the ledger"))
        elif record_hash not in self._seen:
            self._seen.add(record_hash)
            try:
                record = admin.checked(self._trust.for_run_sealed_at(leaf), signed)
                self._records.append(replace(record, leaf=leaf))
            except (Malformed, Untrusted) as error:
                self._faults.append(AdminFault(Fault.UNTRUSTED, leaf, f"{_named(signed)}: {error}"))

    def records(self) -> list[AdminRecord]:
        """Those that passed, in the ledger's order."""
        self._records.sort(key=lambda record: record.leaf or 0)
        return self._records

    def faults(self) -> list[AdminFault]:
        dropped = [
            AdminFault(Fault.DROPPED, leaf, f"the admin record of leaf {leaf} is not in the export")
            for record_hash, leaf in self._leaves.items()
            if record_hash not in self._seen
        ]
        return dropped + self._faults


def _named(signed: bytes) -> str:
    with suppress(Malformed):
        record = admin.parse(signed)
        return f"the record `{record.act}` of {record.subject[:255]!r}"
    return "a record that cannot be read"
