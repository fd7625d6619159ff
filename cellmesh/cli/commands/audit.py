"""Auditing an export of a whole mesh."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, cast

import typer
from msgspec.structs import asdict

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home.key_files import read_revocations, read_trust
from cellmesh.cli import output
from cellmesh.cli.attesters import PANEL, Trusted
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.files import begins_with, private_file
from cellmesh.cli.filters import moment
from cellmesh.cli.options import AsJson
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.data import parse_file
from cellmesh.dsl.expr import Expression, ExpressionError
from cellmesh.dsl.faults import quoted
from cellmesh.journal.bundles import CHUNK_BYTES, FORMAT_1_MAGIC, MAGIC
from cellmesh.journal.checkpoints import MAX_NOTE_SIZE, is_checkpoint

if TYPE_CHECKING:
    from cellmesh.coordinator.audit.period import Audit, Observer
    from cellmesh.coordinator.audit.review import Conclusion, Period

app = typer.Typer()

LINES_AT_ONCE = 1000
TIMES_LISTED = 100


def _option(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Controls and reports")


@dataclass(frozen=True)
class Asked:
    controls: Annotated[Path | None, _option(metavar="FILE", help="Rules that each run must meet.")] = None
    begin: Annotated[
        str | None,
        _option("--from", metavar="TIME", help="Runs under way then or later: 2026-01-01, in UTC."),
    ] = None
    until: Annotated[str | None, _option(metavar="TIME", help="Runs under way before then.")] = None
    table: Annotated[
        Path | None, _option(metavar="FILE.csv|FILE.json", help="Also write a table of the runs.")
    ] = None
    column: Annotated[
        list[str] | None,
        _option(metavar="NAME=EXPR", help="Add a column, as amount=input.amount. Repeatable."),
    ] = None
    report: Annotated[Path | None, _option(metavar="FILE.html", help="Also write a page for people.")] = None


@command(app, Panel.AUDIT)
def audit(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="From `cellmesh export --all`.")],
    root: Annotated[
        Path, typer.Option(metavar="FILE", help="The mesh's root.pub, with revocations beside it.")
    ],
    asked: Asked,
    trusted: Trusted,
    since: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="A checkpoint that you kept from earlier.")
    ] = None,
    revocations: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Revocations that you hold. Repeatable.")
    ] = None,
    one_tenant: Annotated[
        bool, typer.Option("--one-tenant", help="Accept a tenant's export, which withholds others' leaves.")
    ] = False,
    witnessed_since: Annotated[
        str, typer.Option(metavar="TIME", help="How old the cosignatures may be.", rich_help_panel=PANEL)
    ] = "1d",
    as_json: AsJson = False,
) -> None:
    """Verify every run of an export, offline, and check your controls. Exit status 0 only for `complete`."""
    from cellmesh.coordinator.audit import period
    from cellmesh.coordinator.audit.review import Verdict

    if begins_with(export, MAGIC, FORMAT_1_MAGIC):
        raise Invalid(
            f"{export} is a run's bundle, not an export of many runs: check it with `cellmesh verify`"
        )
    trust = read_trust(root).knowing(each for path in revocations or () for each in read_revocations(path))
    kept = None if since is None else _checkpoint(since)
    _keep_apart([asked.table, asked.report], [export, root, since, asked.controls, *(revocations or ())])

    attesters, recent = trusted.attesters(), moment(witnessed_since, "--witnessed-since", UTC)

    def check(file: BinaryIO, observer: "Observer | None") -> "Audit":
        return period.audit(
            file,
            trust,
            kept,
            observer=observer,
            now=clock.now(),
            one_tenant=one_tenant,
            attesters=attesters,
            witnessed_since=recent,
        )

    found = _review(export, asked, check)
    if as_json:
        span = {"from": found.period.begin, "until": found.period.until, "runs": found.runs}
        added = {"verdict": found.verdict, "admin": found.admin, "controls": found.controls}
        output.emit(asdict(found.audit) | added | {"period": None if asked == Asked() else span})
    else:
        lines = _lines(found)
        while some := list(islice(lines, LINES_AT_ONCE)):
            output.say(*some)
    if found.verdict is not Verdict.COMPLETE:
        raise typer.Exit(Exit.BAD)


def _checkpoint(path: Path) -> str:
    if not path.exists() and path.name[:4].isdigit():
        raise Invalid(f"there is no file {path}: --since takes a checkpoint, and --from takes a date")
    with path.open("rb") as file:
        kept = file.read(MAX_NOTE_SIZE + 1).decode(errors="replace")
    if not is_checkpoint(kept):
        raise Invalid(f"{path} is not a checkpoint: give a file from `cellmesh checkpoint -o FILE`")
    return kept


def _keep_apart(written: list[Path | None], read: list[Path | None]) -> None:
    taken = {path.resolve() for path in read if path}
    for path in filter(None, written):
        if path.resolve() in taken:
            raise Invalid(f"{path} is named twice, and would be overwritten: write to another file")
        taken.add(path.resolve())


class _Hashed:
    """The page names the file that was checked, which may be a pipe."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        self._hash.update(data := self._file.read(size))
        return data

    def finish(self) -> bytes:
        while self.read(CHUNK_BYTES):
            pass
        return self._hash.digest()


class _Unfinished(Exception):
    """Leaves a table unwritten, since part of one would pass for the whole."""


def _review(
    export: Path, asked: Asked, check: Callable[[BinaryIO, "Observer | None"], "Audit"]
) -> "Conclusion":
    from cellmesh.coordinator.audit.controls import rules
    from cellmesh.coordinator.audit.period_page import PeriodPage
    from cellmesh.coordinator.audit.review import Review, Row
    from cellmesh.coordinator.audit.run_table import CsvTable, JsonTable

    span, columns = _period(asked), _columns(asked)
    controls = () if asked.controls is None else rules.read(parse_file(asked.controls))
    kinds: dict[str, type[CsvTable | JsonTable]] = {".csv": CsvTable, ".json": JsonTable}
    if asked.table and asked.table.suffix.lower() not in kinds:
        raise Invalid(f"--table takes a file that ends in .csv or .json, not {asked.table}")
    page = PeriodPage(controls, list(columns))
    readers: list[Callable[[Row], object]] = [page.see] if asked.report else []
    with export.open("rb") as file, ExitStack() as outputs:
        report = asked.report and outputs.enter_context(private_file(asked.report))
        hashed = _Hashed(file)
        with suppress(_Unfinished), ExitStack() as tabling:
            if asked.table:
                table = kinds[asked.table.suffix.lower()](list(columns))
                (rows := tabling.enter_context(private_file(asked.table))).write(table.begin())
                readers.append(lambda row: rows.write(table.row(row)))
            review = Review(span, controls, columns, readers)
            observer = None if asked == Asked() else review
            found = review.conclude(check(cast(BinaryIO, hashed) if report else file, observer))
            if asked.table and found.audit.problem is not None:
                output.note(f"{asked.table} is not written, since the export could not be read to its end.")
                raise _Unfinished
            if asked.table:
                rows.write(table.end())
        if report:
            report.write(page.page(found, hashed.finish()).encode())
    return found


def _period(asked: Asked) -> "Period":
    from cellmesh.coordinator.audit.review import Period

    begin, until = (
        None if text is None else round(moment(text, option, UTC).timestamp() * 1000)
        for text, option in ((asked.begin, "--from"), (asked.until, "--until"))
    )
    if begin is not None and until is not None and begin >= until:
        raise Invalid("--from must be before --until, which is the first moment after the period")
    return Period(begin, until)


def _columns(asked: Asked) -> dict[str, Expression]:
    from cellmesh.coordinator.audit.controls.checking import reads
    from cellmesh.coordinator.audit.run_table import COLUMNS

    if asked.column and not (asked.table or asked.report):
        raise Invalid("--column adds to a table: give --table or --report too")
    columns: dict[str, Expression] = {}
    for text in asked.column or ():
        name, _, source = map(str.strip, text.partition("="))
        if not (name and source) or source.startswith("="):
            raise Invalid(f"--column takes NAME=EXPRESSION, such as amount=input.amount: not {quoted(text)}")
        if name in (*COLUMNS, "unknown", *columns):
            raise Invalid(f"the table has a column {quoted(name)} already: give yours another name")
        try:
            columns[name] = Expression(source)
        except ExpressionError as error:
            raise Invalid(f"--column {name}: {error}") from None
        for message, hint in reads(columns[name]).faults:
            raise Invalid(f"--column {name}: {message}" + (f" ({hint})" if hint else ""))
    return columns


def _lines(found: "Conclusion") -> Iterator[str]:
    from cellmesh.coordinator.audit import summary
    from cellmesh.coordinator.audit.controls.judging import FALSE

    checked, span = found.audit, found.period
    if checked.problem is not None:
        yield f"{found.verdict}: {checked.problem}"
        return
    runs = output.count(checked.runs, "run")
    yield f"{found.verdict}: {runs} of mesh {checked.mesh}, against {summary.leaves(checked.leaves)}"
    yield from summary.ledger_notes(checked)
    ends = {"from": span.begin, "until": span.until}
    if bounds := [f"{word} {summary.utc(time)}" for word, time in ends.items() if time is not None]:
        yield f"The period {' '.join(bounds)} UTC has {output.count(found.runs, 'run')}."
    for control in found.controls:
        lists = {"breach": control.breaches, "unjudged": control.unjudged}
        counts = [
            f"held for {output.count(control.held, 'run')}" + f" ({control.live:,} live)" * bool(control.live)
        ]
        counts += [
            f"{words} {sum(len(each.runs) for each in listed):,}"
            for words, listed in (("breached by", control.breaches), ("not judged for", control.unjudged))
            if listed
        ]
        yield f"{control.result:<11} {control.name}: {', '.join(counts)}"
        yield from (f"  {remark}" for remark in control.unmatched)
        for word, listed in lists.items():
            for each in listed:
                reason = "" if each.reason == FALSE else f": {each.reason}"
                yield from (f"  {word:<9} {run}{reason}" for run in each.runs)
    yield from (f"{word:<11} {text}" for word, text in summary.findings(checked))
    for run, times in islice(checked.ended.items(), TIMES_LISTED):
        yield f"dated       {run} ended {times}"
    if len(checked.ended) > TIMES_LISTED:
        yield f"dated       and {len(checked.ended) - TIMES_LISTED:,} more, which --json and --table list"
    for record in found.admin:
        detail = summary.record_detail(record)
        where = "" if record.tenant is None else f" in {record.tenant}"
        act = f"{record.act} {record.subject}{where}, by {record.who}" + (f" ({detail})" if detail else "")
        yield f"admin       {summary.utc(record.time)} {act}"
