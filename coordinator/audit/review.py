"""What an audit says of one period: a row for each of its runs, and whether the controls held."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from enum import StrEnum
from typing import Any

from msgspec import Struct

from cellmesh.coordinator.audit.controls.admin_times import AdminTimes
from cellmesh.coordinator.audit.controls.checking import reads
from cellmesh.coordinator.audit.controls.facts import Facts, Family
from cellmesh.coordinator.audit.controls.judging import ControlReport, Judge, Result, Ruling
from cellmesh.coordinator.audit.controls.names import Fields
from cellmesh.coordinator.audit.controls.rules import Control
from cellmesh.coordinator.audit.findings import Report
from cellmesh.coordinator.audit.period import Audit, Outcome
from cellmesh.coordinator.core.ids import time_of
from cellmesh.dsl.durations import DAY
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.expr.kinds import Partial, Unknown
from cellmesh.dsl.model import Workflow
from cellmesh.executors.machine import Effect
from cellmesh.journal.admin import AdminRecord
from cellmesh.journal.reader import Entry


class Period(Struct, frozen=True):
    """In milliseconds since 1970. `until` is the first moment after it."""

    begin: int | None = None
    until: int | None = None

    def meets(self, first: int, last: int | None) -> bool:
        """A run is of every period in which it was under way, so no step falls between two audits."""
        too_late = self.until is not None and first >= self.until
        return not too_late and (self.begin is None or last is None or last >= self.begin)


class Standing(StrEnum):
    """Of one run's record."""

    COMPLETE = "complete"
    VALID_SO_FAR = "valid_so_far"
    REDACTED = "redacted"
    MOCKED = "mocked"
    INVALID = "invalid"
    CHANGED = "changed"
    MISSING = "missing"
    REMOVED = "removed"


_UNREADABLE = {
    Standing.INVALID: "its bundle is invalid",
    Standing.CHANGED: "the run is not the one in the ledger",
    Standing.MISSING: "the run is missing from the export",
    Standing.REMOVED: "retention removed the run",
}


class Row(Struct, kw_only=True):
    """A run in the table. Of one whose record is gone or invalid, it has only what the ledger knows."""

    run: str
    workflow: str | None = None
    tenant: str | None = None
    parent: str | None = None
    label: str | None = None
    status: str | None = None
    started: int | None = None
    ended: int | None = None
    ended_after: int | None = None
    ended_before: int | None = None
    initiator: str | None = None
    caller: str | None = None
    approved_by: list[str] = []
    rejected_by: list[str] = []
    actions: list[str] = []
    cells: list[str] = []
    documents: list[str] = []
    record: Standing
    breaches: dict[str, str] = {}
    unjudged: dict[str, str] = {}
    """Both give the reason by the control's name."""
    columns: dict[str, Any] = {}
    """The auditor's own. A value that could not be worked out is `Unknown`."""


class Verdict(StrEnum):
    COMPLETE = "complete"
    UNJUDGED = "unjudged"
    BREACHED = "breached"
    INVALID = "invalid"


class Conclusion(Struct, frozen=True):
    verdict: Verdict
    audit: Audit
    period: Period
    runs: int
    """Of the period."""
    admin: list[AdminRecord]
    """Likewise, by their `order`."""
    controls: list[ControlReport]


class Review:
    """An observer of an audit. It keeps one bundle at a time, and of the others only the ids in findings."""

    def __init__(
        self,
        period: Period,
        controls: Sequence[Control] = (),
        columns: Mapping[str, Expression] | None = None,
        readers: Sequence[Callable[[Row], object]] = (),
    ) -> None:
        """Each of the `readers` is given each row."""
        self._period, self._columns, self._readers = period, columns or {}, readers
        self._judges = [Judge(control) for control in controls]
        self._wanted = reads(*self._columns.values())
        self._columns_read_admin = "admin" in self._wanted.names
        for judge in self._judges:
            self._wanted.names |= judge.reads.names
            self._wanted.keys |= judge.reads.keys
        self._admin = AdminTimes((), False)
        self._family = Family(self._wanted)
        self._runs = 0

    def admin(self, records: Sequence[AdminRecord], is_whole: bool, withholds: bool) -> None:
        for judge in self._judges:
            judge.learn_roles(records)
        if "admin" in self._wanted.names:
            self._admin = AdminTimes(records, is_whole, withholds)

    def entry(self, run: str, workflow: Workflow, entry: Entry, effect: Effect | None) -> None:
        self._family.see(run, workflow, entry, effect)

    def bundle(self, report: Report, changed: Set[str]) -> None:
        runs, self._family = self._family.end(), Family(self._wanted)
        ids = dict.fromkeys(run.run for run in runs)
        if report.problem is not None:
            for run in ids | dict.fromkeys(filter(None, [report.problem.run])):
                self._unreadable(Row(run=run, record=Standing.INVALID))
        elif not changed.isdisjoint(ids):
            for run in ids:
                self._unreadable(Row(run=run, record=Standing.CHANGED))
        else:
            proven = {run.run: run.ended for run in report.runs}
            for facts in runs:
                if times := proven.get(facts.run):
                    facts.prove(times)
                if self._period.meets(facts.earliest, None if facts.ended is None else facts.latest):
                    self._judge(facts)

    def conclude(self, audit: Audit) -> Conclusion:
        for run in audit.missing:
            self._unreadable(Row(run=run, record=Standing.MISSING))
        for gone in audit.removed:
            known: Fields = {"workflow": gone.workflow, "tenant": gone.tenant, "ended": gone.ended}
            self._unreadable(Row(run=gone.run, record=Standing.REMOVED, **known), gone.ended or gone.time)
        controls = [judge.report(audit.problem is None) for judge in self._judges]
        results = {control.result for control in controls}
        if audit.verdict is not Outcome.COMPLETE:
            verdict = Verdict.INVALID
        elif Result.BREACHED in results:
            verdict = Verdict.BREACHED
        else:
            verdict = Verdict.COMPLETE if results <= {Result.HELD} else Verdict.UNJUDGED
        admin = [record for record in audit.admin if self._period.meets(record.time, record.time)]
        admin.sort(key=lambda record: record.order)
        return Conclusion(verdict, audit, self._period, self._runs, admin, controls)

    def _judge(self, run: Facts) -> None:
        names, workflows = run.names(self._wanted), [each.name for each in run.workflows]
        rulings = {
            judge.control.name: judge.judge(run, names, self._admin)
            for judge in self._judges
            if judge.covers(run.origin.tenant, workflows)
        }
        self._runs += 1
        if self._readers:
            row = _row(run)
            row.columns = dict(self._values(run, names))
            self._give(row, rulings)

    def _values(self, run: Facts, names: Fields) -> Iterator[tuple[str, Any]]:
        if self._columns_read_admin:
            names = names | {"admin": self._admin.around(run, DAY)}
        for name, formula in self._columns.items():
            try:
                yield name, formula.evaluate(Partial(names))
            except ExpressionError as error:
                yield name, Unknown(str(error))

    def _unreadable(self, row: Row, last: int | None = None) -> None:
        row.started = time_of(row.run) or None
        if not self._period.meets(first := row.started or 0, last and max(first, last)):
            return
        ruling = Ruling(Result.UNJUDGED, _UNREADABLE[row.record])
        covering = [each for each in self._judges if each.covers(row.tenant, [*filter(None, [row.workflow])])]
        self._runs += 1
        self._give(row, {judge.control.name: judge.note(row.run, ruling) for judge in covering})

    def _give(self, row: Row, rulings: Mapping[str, Ruling | None]) -> None:
        for name, ruling in rulings.items():
            if ruling is not None and ruling.result is not Result.HELD:
                (row.breaches if ruling.result is Result.BREACHED else row.unjudged)[name] = ruling.reason
        for reader in self._readers:
            reader(row)


def _row(run: Facts) -> Row:
    origin, votes = run.origin, run.lists["votes"]
    if origin.is_test or run.ended is None:
        record = Standing.MOCKED if origin.is_test else Standing.VALID_SO_FAR
    else:
        record = Standing.REDACTED if run.redacted else Standing.COMPLETE
    return Row(
        run=run.run,
        workflow=run.workflows[-1].name,
        tenant=origin.tenant,
        parent=None if origin.parent is None else origin.parent.run,
        label=origin.label,
        status=run.status,
        started=run.started,
        ended=run.ended,
        ended_after=run.ended_after,
        ended_before=run.ended_before,
        initiator=origin.initiator,
        caller=origin.caller,
        approved_by=[*dict.fromkeys(vote["voter"] for vote in votes if vote["vote"] == "approved")],
        rejected_by=[*dict.fromkeys(vote["voter"] for vote in votes if vote["vote"] == "rejected")],
        actions=[*dict.fromkeys(map(_action, run.lists["actions"]))],
        cells=list(run.cells),
        documents=[each["digest"] for each in run.lists["documents"] if each["run"] == run.run],
        record=record,
    )


def _action(action: Fields) -> str:
    by = action["by"] or action["caller"] or action["user"]
    return " ".join(filter(None, (action["action"], action["path"], by and f"by {by}")))
