"""An audit's findings in words, for the terminal and for the period's page."""

from collections.abc import Iterator

import msgspec

from cellmesh.coordinator.audit.controls.names import timestamp
from cellmesh.coordinator.audit.period import Audit
from cellmesh.journal.admin import AdminRecord


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def leaves(number: int) -> str:
    return counted(number, "leaf", "leaves")


def utc(milliseconds: int) -> str:
    return f"{timestamp(milliseconds).local():%Y-%m-%d %H:%M:%S}"


def ledger_notes(found: Audit) -> Iterator[str]:
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in found.bundles.items())
    yield f"Bundles: {verdicts or 'none'}"
    if found.since is not None:
        yield f"The ledger continues the {leaves(found.since)} of the checkpoint that you kept."
    if found.witnessed is not None:
        when = f"{found.witnessed:%Y-%m-%d %H:%M:%S} UTC"
        yield f"The ledger continues all that your witnesses had seen by {when}."
    elif found.since is None:
        yield "Without --since or --witness, a ledger that was rolled back or written anew is not noticed."
    if found.withheld:
        yield f"The export withholds {leaves(found.withheld)}, on its word that they are not yours."


def findings(found: Audit) -> Iterator[tuple[str, str]]:
    """Each as one word and what it is about. Those that fail an audit come first."""
    yield from ((each.fault, each.message) for each in found.admin_faults)
    yield from (("missing", run) for run in found.missing)
    yield from (("changed", run) for run in found.changed)
    for each in found.invalid:
        where = "" if each.seq is None else f" entry {each.seq}"
        yield "invalid", f"{each.run or 'a bundle'}{where} ({each.rule}): {each.message}"
    for gone in sorted(found.removed, key=lambda gone: gone.objection is None):
        when = f"by retention, {utc(gone.time)[:10]}" + (
            "" if gone.judged else ", under format 1: not judged"
        )
        if gone.objection is None:
            yield "removed", f"{gone.run} {when}"
        else:
            yield "unkept", f"{gone.run} was removed {when}, although {gone.objection}"
    yield from (("disputed", f"{run} ended {times}") for run, times in found.ended.items() if times.disputed)
    yield from (("redacted", run) for run in found.redacted)
    yield from (("unanchored", run) for run in found.unanchored)


def record_detail(record: AdminRecord) -> str:
    return "; ".join(
        f"{key}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for key, value in record.detail.items()
        if value not in (None, [], {}, "") and value is not False and (key, value) != ("name", record.subject)
    )
