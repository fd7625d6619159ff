"""Auditing an export of a whole mesh."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home.key_files import read_revocations, read_trust
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.ledger import leaf_count
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson
from cellmesh.coordinator.runs import clock
from cellmesh.journal.checkpoints import MAX_NOTE_SIZE, is_checkpoint

if TYPE_CHECKING:
    from cellmesh.coordinator.audit.period import Audit

app = typer.Typer()


@command(app, Panel.AUDIT)
def audit(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="From `cellmesh export --all`.")],
    root: Annotated[
        Path, typer.Option(metavar="FILE", help="The mesh's root.pub, with revocations beside it.")
    ],
    since: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="A checkpoint that you kept from earlier.")
    ] = None,
    revocations: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Revocations that you hold. Repeatable.")
    ] = None,
    one_tenant: Annotated[
        bool, typer.Option("--one-tenant", help="Accept a tenant's export, which withholds others' leaves.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Verify every run of an export, offline, and list those that are missing or changed."""
    from cellmesh.coordinator.audit import period

    trust = read_trust(root).knowing(each for path in revocations or () for each in read_revocations(path))
    kept = None
    if since is not None:
        with since.open("rb") as file:
            kept = file.read(MAX_NOTE_SIZE + 1).decode(errors="replace")
        if not is_checkpoint(kept):
            raise Invalid(f"{since} is not a checkpoint: give a file from `cellmesh checkpoint -o FILE`")
    with export.open("rb") as file:
        found = period.audit(file, trust, kept, now=clock.now(), one_tenant=one_tenant)
    if as_json:
        output.emit(found)
    else:
        output.say(*_lines(found))
    if found.verdict is not period.Outcome.COMPLETE:
        raise typer.Exit(Exit.BAD)


def _lines(found: "Audit") -> list[str]:
    if found.problem is not None:
        return [f"{found.verdict}: {found.problem}"]
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in found.bundles.items())
    runs = output.count(found.runs, "run")
    lines = [
        f"{found.verdict}: {runs} of mesh {found.mesh}, against {leaf_count(found.leaves)}",
        f"Bundles: {verdicts or 'none'}",
        "Without --since, a ledger that was rolled back or written anew is not noticed."
        if found.since is None
        else f"The ledger continues the {leaf_count(found.since)} of the checkpoint that you kept.",
    ]
    if found.withheld:
        lines.append(
            f"The export withholds {leaf_count(found.withheld)}, on its word that they are not yours."
        )
    lines += [f"{each.fault:<11} {each.message}" for each in found.admin_faults]
    lines += [f"missing     {run}" for run in found.missing]
    lines += [f"changed     {run}" for run in found.changed]
    for each in found.invalid:
        where = "" if each.seq is None else f" entry {each.seq}"
        lines.append(f"invalid     {each.run or 'a bundle'}{where} ({each.rule}): {each.message}")
    for gone in found.removed:
        when = f"by retention, {_day(gone.time)}" + ("" if gone.judged else ", under format 1: not judged")
        if gone.objection is None:
            lines.append(f"removed     {gone.run} {when}")
        else:
            lines.append(f"unkept      {gone.run} was removed {when}, although {gone.objection}")
    lines += [f"redacted    {run}" for run in found.redacted]
    return lines + [f"unanchored  {run}" for run in found.unanchored]


def _day(time: int) -> str:
    try:
        return f"{datetime.fromtimestamp(time / 1000, UTC):%Y-%m-%d}"
    except (ValueError, OverflowError, OSError):
        return f"at the impossible time {time}"
