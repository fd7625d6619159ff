"""The verdict on a bundle."""

import hashlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import read_revocations, read_trust
from cellmesh.cli import output
from cellmesh.cli.attesters import Trusted
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.files import begins_with, private_file
from cellmesh.cli.options import AsJson
from cellmesh.journal import periods
from cellmesh.journal.bundles import chunks_of
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.revocations import parse
from cellmesh.journal.verify import Verdict

if TYPE_CHECKING:
    from cellmesh.coordinator.audit.findings import Report

LISTED = 20

app = typer.Typer()


@command(app, Panel.AUDIT)
def verify(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file from `cellmesh export`.")],
    trusted: Trusted,
    root: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The mesh's root.pub, with revocations beside it. Default: the home's."
        ),
    ] = None,
    revocations: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Revocations that you hold. Repeatable.")
    ] = None,
    remote: Annotated[
        list[Path] | None,
        typer.Option(metavar="BUNDLE", help="The bundle of a child run on another mesh. Repeatable."),
    ] = None,
    remote_root: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="The root.pub of another mesh. Repeatable.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page for people.")
    ] = None,
    home: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where root.pub is, if --root is not given.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a bundle offline and give a verdict. Exit status 0 only for `complete`."""
    from cellmesh.coordinator.audit import replay
    from cellmesh.coordinator.audit.timeline import Timelines

    if begins_with(bundle, periods.MAGIC, periods.FORMAT_1_MAGIC):
        raise Invalid(
            f"{bundle} is an export of many runs, not a run's bundle: check it with `cellmesh audit`, "
            "and add --one-tenant if it is a tenant's"
        )
    if root is None:
        root = (Home(home) if home else Home.default()).root_public_file
        if not root.exists():
            raise Invalid(f"there is no {root}: give --root the root.pub of the mesh that made the bundle")
    trust = read_trust(root)
    roots = [read_trust(file) for file in remote_root or ()]
    for file in revocations or ():
        _learn(file, [*roots, trust])
    timelines = Timelines()
    hashed = hashlib.sha256()

    def hashing() -> Iterator[bytes]:
        for chunk in chunks_of(bundle):
            hashed.update(chunk)
            yield chunk

    chunks = hashing()
    found = replay.verify(
        chunks if report else bundle,
        trust,
        bundles=remote or (),
        roots=roots,
        attesters=trusted.attesters(),
        observer=timelines.see if report else None,
    )
    if report:
        from cellmesh.coordinator.audit.page import page

        if report.exists() and report.samefile(bundle):
            raise typer.BadParameter("The report would overwrite the bundle.", param_hint="--report")
        deque(chunks, maxlen=0)  # The page names the whole file, however early the check stopped.
        with private_file(report) as written:
            written.write(page(found, timelines, hashed.digest()).encode())
    if as_json:
        output.emit(found)
    else:
        output.say(*_lines(found))
    if found.verdict is not replay.Verdict.COMPLETE:
        raise typer.Exit(Exit.BAD)


def _learn(file: Path, trusts: list[Trust]) -> None:
    by_mesh = {trust.mesh: trust for trust in trusts}
    for signed in read_revocations(file):
        if (mesh := parse(signed[0]).mesh) not in by_mesh:
            raise Untrusted(f"{file} holds a revocation of mesh {mesh}, whose root was not given")
        by_mesh[mesh].revoke(signed)


def _lines(report: "Report") -> Iterator[str]:
    yield f"{report.verdict}"
    if (problem := report.problem) is not None:
        where = [f"run {problem.run}"] * bool(problem.run) + [f"entry {problem.seq}"] * (
            problem.seq is not None
        )
        yield f"{', '.join(where) or 'the file'} breaks the rule `{problem.rule}`: {problem.message}"
        return
    if report.verdict is Verdict.MOCKED:
        yield "This run was a test: mocks took the place of effects or approvals, or its clock was moved."
    for run in report.runs[:LISTED]:
        ending = f"sealed as {run.outcome}" if run.sealed else "not sealed"
        redacted = f", {len(run.redacted):,} of them redacted" if run.redacted else ""
        yield f"run {run.run}: {run.entries:,} entries, {ending}{redacted}"
        if run.ended is not None:
            yield f"  ended {run.ended}"
        yield from (f"  not attested by {each}" for each in run.unattested)
    yield from _more(len(report.runs))
    if report.verdict is Verdict.UNPROVEN:
        yield "Ask for a new export, made after `cellmesh checkpoint`, and check the keys that you gave."
    yield "Anchored in the ledger." if report.anchored else "Not anchored in the ledger."
    for child in report.absent[:LISTED]:
        yield f"The child {child} has not ended and is not in the bundle."
    for remote in [each for each in report.remotes if not each.followed][:LISTED]:
        if remote.run is None or remote.mesh is None:
            yield f"Not followed: a child on {remote.remote}, of which the journal has no seal."
        else:
            yield f"Not followed: run {remote.run} on {remote.remote}. Give --remote and --remote-root."
    if report.unchecked:
        yield "Decisions that could not be derived again:"
        for each in report.unchecked[:LISTED]:
            what = " ".join(filter(None, (each.kind, each.node, each.outcome)))
            yield f"  run {each.run}, entry {each.seq}: {what}"
        yield from _more(len(report.unchecked))
    yield "On the coordinator's word:"
    yield from (f"  {text}" for text in dict.fromkeys(reliance.text for reliance in report.on_word))


def _more(count: int) -> Iterator[str]:
    if count > LISTED:
        yield f"  and {count - LISTED:,} more, which --json lists"
