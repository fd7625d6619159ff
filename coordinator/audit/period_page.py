"""The audit of a period as one self-contained page, for a reader who is no programmer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from markupsafe import Markup
from msgspec.structs import replace

from cellmesh.coordinator.audit.controls.judging import FALSE, ControlReport, Finding, Result
from cellmesh.coordinator.audit.controls.rules import Control
from cellmesh.coordinator.audit.elements import (
    MAX_TEXT,
    join,
    left_out,
    moment,
    small,
    table,
    tag,
    whole_page,
)
from cellmesh.coordinator.audit.review import Conclusion, Period, Row, Standing, Verdict
from cellmesh.coordinator.audit.run_table import plain
from cellmesh.coordinator.audit.summary import counted, findings, ledger_notes, record_detail
from cellmesh.coordinator.audit.timeline import MAX_ROWS
from cellmesh.journal.admin import AdminRecord

_VERDICTS = {
    Verdict.COMPLETE: ("good", "The records are genuine, and every control held"),
    Verdict.UNJUDGED: ("warn", "The records are genuine, but not every control could be judged"),
    Verdict.BREACHED: ("bad", "Controls were breached"),
    Verdict.INVALID: ("bad", "These records cannot be relied on"),
}
_NO_CONTROLS = "The records are genuine. No control was checked"
_RESULTS = {
    Result.HELD: ("good", "held"),
    Result.BREACHED: ("bad", "breached"),
    Result.UNJUDGED: ("warn", "not judged"),
    Result.UNMATCHED: ("warn", "matches nothing"),
}
_STATUSES = ("completed", "refused", "failed", "cancelled", "live")


class _Listed:
    """The first rows of a kind, and how many there are."""

    def __init__(self, wants: Callable[[Row], object]) -> None:
        self.wants = wants
        self.rows: list[Row] = []
        self.total = 0


@dataclass(slots=True)
class _Use:
    workflow: str | None
    first: int
    last: int
    runs: int = 0


class PeriodPage:
    """Give `see` each row, then ask for the `page`. What it keeps does not grow with the runs."""

    def __init__(self, controls: Sequence[Control], columns: Sequence[str]) -> None:
        self._controls, self._columns = controls, columns
        self._lists = {
            "Runs that breached a control": _Listed(lambda row: row.breaches),
            "Runs that could not be judged": _Listed(lambda row: row.unjudged and not row.breaches),
            "Other runs in which an operator stepped in": _Listed(lambda row: row.actions),
            "Other runs": _Listed(lambda row: True),
        }
        self._statuses: dict[str, Counter[str | None]] = {}
        self._documents: dict[str, _Use] = {}
        self._has_more_documents = False

    def see(self, row: Row) -> None:
        listed = next(each for each in self._lists.values() if each.wants(row))
        listed.total += 1
        if len(listed.rows) < MAX_ROWS:
            shown = {name: plain(value)[: MAX_TEXT + 1] for name, value in row.columns.items()}
            listed.rows.append(replace(row, columns=shown))
        name = row.workflow or "(not known)"
        has_room = name in self._statuses or len(self._statuses) < MAX_ROWS
        self._statuses.setdefault(name if has_room else "(all others)", Counter())[row.status] += 1
        for digest in row.documents:
            if digest not in self._documents and len(self._documents) == MAX_ROWS:
                self._has_more_documents = True
                continue
            time = row.started or 0
            use = self._documents.setdefault(digest, _Use(row.workflow, time, time))
            use.first, use.last, use.runs = min(use.first, time), max(use.last, time), use.runs + 1

    def page(self, found: Conclusion, export_hash: bytes) -> str:
        tone, headline = _VERDICTS[found.verdict]
        if found.verdict is Verdict.COMPLETE and not found.controls:
            headline = _NO_CONTROLS
        verdict = tag("small", "Audit of a period. Verdict: ", tag("code", found.verdict))
        body = [tag("header", verdict, tag("h1", headline), tag("p", self._gist(found)), css=tone)]
        if found.audit.problem is None:
            body += [tag("p", _period(found.period)), *self._sections(found)]
        return whole_page(found.verdict, body, found.audit.mesh, export_hash, "audit")

    def _gist(self, found: Conclusion) -> str:
        if found.audit.problem is not None:
            return f"No run was judged, because {found.audit.problem}."
        breached, unjudged, *_ = (listed.total for listed in self._lists.values())
        held = sum(control.result is Result.HELD for control in found.controls)
        parts = [
            f"The period has {counted(found.runs, 'run')} and {counted(len(found.admin), 'admin record')}.",
            found.controls and f"{held:,} of {counted(len(found.controls), 'control')} held.",
            breached and f"{counted(breached, 'run')} breached a control.",
            unjudged and f"{counted(unjudged, 'run')} could not be judged.",
        ]
        return " ".join(str(part) for part in parts if part)

    def _sections(self, found: Conclusion) -> Iterator[Markup]:
        if found.verdict is Verdict.INVALID:
            yield from _ledger(found)
        if found.controls:
            yield tag("h2", "Controls")
            rows = map(_control, self._controls, found.controls)
            yield table(("Control", "Result", "Held", "Breached", "Not judged"), rows)
        *notable, others = self._lists.items()
        for title, listed in notable:
            yield from self._runs(title, listed)
        yield tag("h2", "Who changed what")
        if records := found.admin[:MAX_ROWS]:
            yield table(("When (UTC)", "Act", "On", "By"), map(_admin, records))
            yield from left_out(MAX_ROWS, len(found.admin))
        else:
            yield tag("p", "The export has no admin record of this period.")
        yield from self._totals()
        if found.verdict is not Verdict.INVALID:
            yield from _ledger(found)
        yield from self._runs(others[0] if any(each.total for _, each in notable) else "Runs", others[1])

    def _runs(self, title: str, listed: _Listed) -> Iterator[Markup]:
        if listed.total:
            has_findings = bool(listed.rows[0].breaches or listed.rows[0].unjudged)
            header = ("Run", "Status", "People", *self._columns, *["Controls"] * has_findings)
            yield tag("h2", title)
            yield table(header, (self._run(row)[: len(header)] for row in listed.rows))
            yield from left_out(len(listed.rows), listed.total)

    def _run(self, row: Row) -> tuple[object, ...]:
        people = {"Approved by": row.approved_by, "Rejected by": row.rejected_by, "Operators:": row.actions}
        started = row.status and (
            f"Started by {row.initiator}" if row.initiator else "No initiator was named"
        )
        rulings = [("bad", *each) for each in row.breaches.items()]
        rulings += [("warn", name, f"not judged: {reason}") for name, reason in row.unjudged.items()]
        ends = {"after": row.ended_after, "before": row.ended_before}
        proven = (join(f"Provably ended {word} ", moment(time)) for word, time in ends.items() if time)
        when = row.started and moment(row.started)
        return (
            join(tag("code", row.run, css="id"), small(join(row.workflow, " ", when or ""), row.label)),
            join(row.status, small(row.record is not Standing.COMPLETE and f"record: {row.record}", *proven)),
            join(started, small(*(f"{verb} {', '.join(names)}" for verb, names in people.items() if names))),
            *(row.columns.get(name) for name in self._columns),
            join(
                *(
                    tag("div", name, small(why != FALSE and why), css=f"flag {css}")
                    for css, name, why in rulings
                )
            ),
        )

    def _totals(self) -> Iterator[Markup]:
        if self._statuses:
            yield tag("h2", "Workflows")
            rows = (
                (name, *(f"{number:,}" for number in (counts.total(), *(counts[each] for each in _STATUSES))))
                for name, counts in sorted(self._statuses.items())
            )
            yield table(("Workflow", "Runs", *map(str.capitalize, _STATUSES)), rows)
        if self._documents:
            yield tag("h3", "The documents that they followed")
            uses = sorted(self._documents.items(), key=lambda each: (each[1].workflow or "", each[1].first))
            yield table(
                ("Workflow and digest", "Runs", "First started (UTC)", "Last started (UTC)"),
                (
                    (
                        join(use.workflow, small(tag("code", digest))),
                        f"{use.runs:,}",
                        moment(use.first),
                        moment(use.last),
                    )
                    for digest, use in uses
                ),
            )
            if self._has_more_documents:
                yield tag("p", small(f"These are the first {MAX_ROWS:,}."))


def _period(period: Period) -> Markup | str:
    if period == Period():
        return "The period is all that the export holds."
    begin = "" if period.begin is None else join(" from ", moment(period.begin), " UTC")
    until = "" if period.until is None else join(" until ", moment(period.until), " UTC")
    return join("The period runs", begin, until, ". It has every run that was under way in that time.")


def _control(control: Control, report: ControlReport) -> tuple[object, ...]:
    tone, words = _RESULTS[report.result]
    rule = {
        "Workflow": ", ".join(control.workflow),
        "Tenant": ", ".join(control.tenant),
        "When": control.when and control.when.source,
        "Requires": control.require and control.require.source,
        "Approved documents": ", ".join(control.digests),
        "Approved code": ", ".join(control.code),
    }
    terms = (join(name, ": ", tag("code", text.strip())) for name, text in rule.items() if text)
    return (
        join(control.name, small(control.description, *terms)),
        join(tag("mark", words, css=tone), small(*report.unmatched)),
        join(f"{report.held:,}", small(report.live and f"{report.live:,} so far")),
        _total(report.breaches),
        _total(report.unjudged),
    )


def _total(found: list[Finding]) -> str:
    return f"{sum(len(each.runs) for each in found):,}"


def _admin(record: AdminRecord) -> tuple[object, ...]:
    return (
        moment(record.time),
        record.act.replace("_", " "),
        join(record.subject, small(record.tenant and f"Tenant {record.tenant}", record_detail(record))),
        join(record.who, small(f"Signed by {record.signer}")),
    )


def _ledger(found: Conclusion) -> Iterator[Markup]:
    yield tag("h2", "The ledger")
    yield tag("p", "These checks cover the whole export, whatever the period.")
    yield tag("ul", *(tag("li", note) for note in ledger_notes(found.audit)))
    if total := sum(1 for _ in findings(found.audit)):
        yield table(("Finding", "About"), islice(findings(found.audit), MAX_ROWS))
        yield from left_out(MAX_ROWS, total)
