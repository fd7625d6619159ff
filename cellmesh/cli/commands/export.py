"""Bundles for an auditor, and leaving payloads out of them or out of the archive."""

import sys
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated

import typer
from msgspec.structs import replace

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.ledger import own_storage
from cellmesh.cli.errors import Exit
from cellmesh.cli.files import private_file
from cellmesh.cli.options import AsJson, Place, RunId
from cellmesh.journal.bundles import CHUNK_BYTES, AnchorCheck, BundleWriter, Heading, by_run, open_bundle
from cellmesh.journal.pieces import Journal
from cellmesh.journal.records import Signed
from cellmesh.journal.redaction import Choice, Selection, select

app = typer.Typer()

REDACTING = "Leave payloads out"
_NODE = "The payloads of this step and of its body. Repeatable."
_ENTRY = "The payload of this entry; 0 is the run's input. Repeatable."
_TEXT = "Every payload that holds this text. Repeatable."
SPOOLED_BYTES = 16 * 1024 * 1024
_UNANCHORED = (
    "The bundle is not anchored in the ledger, since no checkpoint covers its runs yet: run `cellmesh "
    "checkpoint` in a home that has root.key or the ledger's key, and export again."
)
_COPIES = "Also the payloads that repeat a value from the chosen ones. Default: for a node or an entry."
_FLAG = "--copies/--no-copies"
_NO_RERUNS = "Leave the copies in its reruns, and in the runs that it reran."
_NO_PARENTS = "Of a child, leave the copies in the runs above it."


@command(app, Panel.AUDIT)
async def export(
    target: Target,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")],
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="The id of a run.")] = None,
    every_run: Annotated[
        bool, typer.Option("--all", help="The ledger and every run. With --url or --tenant, one tenant's.")
    ] = False,
    redact_all: Annotated[
        bool, typer.Option("--redact-all", help="Every payload.", rich_help_panel=REDACTING)
    ] = False,
    redact_node: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help=_NODE, rich_help_panel=REDACTING)
    ] = None,
    redact_entry: Annotated[
        list[int] | None, typer.Option(metavar="SEQ", help=_ENTRY, rich_help_panel=REDACTING)
    ] = None,
    redact_text: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help=_TEXT, rich_help_panel=REDACTING)
    ] = None,
    copies: Annotated[bool | None, typer.Option(_FLAG, help=_COPIES, rich_help_panel=REDACTING)] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run and its children as one bundle, which `cellmesh verify` checks offline."""
    choice = _choice(redact_all, redact_node, redact_entry, redact_text, copies)
    if every_run == (run is not None):
        raise Invalid("give either a run or --all")
    if run is None:
        if choice:
            raise Invalid("--all leaves nothing out: export runs one by one, or use `cellmesh redact` first")
        await _export_all(target, out, as_json)
        return
    selection, size, check = Selection([], {}, []), 0, AnchorCheck()
    async with target.client() as mesh:
        with private_file(out) as file, _spool(out) as whole:
            async for chunk in mesh.export_chunks(run):
                size += (whole if choice else file).write(chunk)
                check.feed(chunk)
            if choice:
                selection = await select(partial(_pieces, whole), choice)
                size = sum(map(file.write, _without(whole, selection)))
                _advise(selection)
    if as_json:
        output.emit(
            {
                "run": run,
                "bundle": str(out),
                "bytes": size,
                "redacted": selection.entries,
                "anchored": check.anchored,
            }
        )
    else:
        output.say(f"Wrote {out}: {size:,} bytes" + (f", without {_count(selection)}" if choice else ""))
    if not check.anchored:
        output.note(_UNANCHORED)


def _spool(out: Path) -> "SpooledTemporaryFile[bytes]":
    """For the bundle with nothing left out. A large one is a file with no name, on the output's disk."""
    is_device = out.exists() and not out.is_file()
    return SpooledTemporaryFile(SPOOLED_BYTES, dir=None if is_device else str(out.parent))


def _reread(whole: IO[bytes]) -> tuple[list[Signed], Iterator[tuple[Heading, Journal]]]:
    whole.seek(0)
    return open_bundle(iter(partial(whole.read, CHUNK_BYTES), b""))


async def _pieces(whole: IO[bytes]) -> AsyncIterator[Journal]:
    for _, piece in _reread(whole)[1]:
        yield piece


def _without(whole: IO[bytes], selection: Selection) -> Iterator[bytes]:
    revocations, stream = _reread(whole)
    writer = BundleWriter(revocations)
    for heading, pieces in by_run(stream):
        changed = replace(heading, redacted=heading.redacted or heading.run in selection.entries)
        for piece in pieces:
            yield from writer.add(changed, selection.applied(piece))
    yield writer.finish()


async def _export_tenant(target: Target, out: Path, as_json: bool) -> None:
    size = 0
    async with target.client() as mesh:
        with private_file(out) as file:
            async for chunk in mesh.export_tenant():
                size += file.write(chunk)
    output.answer(
        as_json,
        {"export": str(out), "bytes": size},
        f"Wrote {out}: the runs and admin records of one tenant, for `cellmesh audit --one-tenant`",
    )


async def _export_all(place: Target, out: Path, as_json: bool) -> None:
    from cellmesh.cell.home.connect import ledger_identity
    from cellmesh.coordinator.ledger.export import export_all

    if place.url or place.tenant or (place.address and not place.home.exists):
        await _export_tenant(place, out, as_json)
        return
    async with own_storage(place) as storage:
        with private_file(out) as file:
            exported = await export_all(storage, file, ledger_identity(place.home), place.settings().ledger)
    if as_json:
        output.emit(
            {
                "export": str(out),
                "runs": exported.runs,
                "unreadable": exported.unreadable,
                "unattested": exported.unattested,
            }
        )
    else:
        output.say(f"Wrote {out}: the ledger and {output.count(exported.runs, 'run')}")
    for name, reason in exported.unreadable.items():
        output.note(f"The {name if name.startswith('admin ') else f'run {name}'} is left out: {reason}")
    for fault in exported.unattested:
        output.note(f"cellmesh: {fault}")
    if exported.unreadable or exported.unattested:
        raise typer.Exit(Exit.BAD)


@command(app, Panel.AUDIT)
async def redact(
    run: RunId,
    place: Place,
    node: Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help=_NODE)] = None,
    entry: Annotated[list[int] | None, typer.Option(metavar="SEQ", help=_ENTRY)] = None,
    text: Annotated[list[str] | None, typer.Option("--text", metavar="TEXT", help=_TEXT)] = None,
    copies: Annotated[bool | None, typer.Option(_FLAG, help=_COPIES)] = None,
    no_reruns: Annotated[bool, typer.Option("--no-reruns", help=_NO_RERUNS)] = False,
    no_parents: Annotated[bool, typer.Option("--no-parents", help=_NO_PARENTS)] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask at a terminal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase chosen payloads, or all, of an ended run and its children, with their copies, logs and files."""
    from cellmesh.coordinator.core.ids import RUN_ID
    from cellmesh.coordinator.lifecycle import counterparts, erasure, redaction
    from cellmesh.coordinator.runs import summaries

    choice = _choice(not (node or entry or text), node, entry, text, copies)
    async with own_storage(place) as storage:
        found = await summaries.read(storage.store, run) if RUN_ID.fullmatch(run) else None
        if found is None:
            raise Invalid(f"there is no run {run[:64]!r}: `cellmesh runs` lists them")
        try:
            planned = await redaction.plan(
                storage, found[0], choice, reruns=not no_reruns, parents=not no_parents
            )
            selection, beside = planned.selection, planned.beside
            what = ", ".join([_count(selection), *(output.count(n, noun) for noun, n in beside.items() if n)])
            if len(selection.entries) > 1:
                what += f" in {len(selection.entries):,} runs"
            if not (dry_run or yes) and planned and sys.stdin.isatty():
                output.confirm(f"Erase {what} for good?")
            if not dry_run and not await redaction.perform(storage, planned):
                output.note(erasure.HISTORY_STAYS)
        except redaction.Refused as refusal:
            raise Conflict(str(refusal)) from None
    _advise(selection)
    if as_json:
        counts = {f"{noun}s": number for noun, number in beside.items()}
        output.emit(
            {
                "run": run,
                "redacted": selection.entries,
                **counts,
                "unsure": planned.unsure,
                "dry_run": dry_run,
            }
        )
    else:
        output.say(f"{'Would erase' if dry_run else 'Erased'} {what}")
        for member, seqs in selection.entries.items():
            output.say(f"run {member}: entries {', '.join(map(str, seqs))}")
        for member in planned.unsure:
            output.say(f"Not erased: {counterparts.UNSURE.format(member)}")
    if planned.unsure:
        raise typer.Exit(Exit.BAD)


def _choice(
    everything: bool,
    nodes: list[str] | None,
    entries: list[int] | None,
    texts: list[str] | None,
    copies: bool | None,
) -> Choice:
    if copies and not (nodes or entries or texts):
        raise Invalid("--copies adds to a choice: name a node, an entry or a text too")
    return Choice(
        everything=everything, nodes=nodes or (), entries=entries or (), texts=texts or (), copies=copies
    )


def _advise(selection: Selection) -> None:
    for run in selection.fixed:
        output.note(
            f"In run {run} the text is also in an entry's body or a document, which cannot be redacted."
        )


def _count(selection: Selection) -> str:
    return output.count(sum(map(len, selection.entries.values())), "payload")
