"""An export or a bundle as a folder of files that other tools can read."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import typer
from msgspec.structs import asdict, replace

from cellmesh.cell.client.errors import Invalid
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.dsl.faults import quoted
from cellmesh.executors.machine import Declined
from cellmesh.journal import admin, bundles, periods, private_details
from cellmesh.journal.bundles import CHUNK_BYTES, BundleWriter, by_run, open_bundle
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.entries import Body
from cellmesh.journal.ledger import read_leaf
from cellmesh.journal.periods import Part
from cellmesh.journal.pieces import Journal
from cellmesh.journal.records import Kind, Signed

app = typer.Typer()


@command(app, Panel.AUDIT)
def unpack(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="A file from `cellmesh export`.")],
    out: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Write an export's runs, documents, ledger and admin records as JSON files. It verifies nothing."""
    with export.open("rb") as file:
        magic = file.read(len(periods.MAGIC))
        is_bundle = magic in (bundles.MAGIC, bundles.FORMAT_1_MAGIC)
        if not is_bundle and magic not in (periods.MAGIC, periods.FORMAT_1_MAGIC):
            raise Invalid(f"{export} is not a file that this version of `cellmesh export` could have written")
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise Invalid(f"{out} exists and is not an empty folder: name a new one")
        unpacker = _Unpacker(out)
        if is_bundle:
            unpacker.bundle(chain([magic], iter(partial(file.read, CHUNK_BYTES), b"")))
        else:
            unpacker.export(file, magic)
    found = {"folder": str(out), "runs": unpacker.runs, "problems": unpacker.problems}
    output.answer(as_json, found, f"Wrote {output.count(unpacker.runs, 'run')} to {out}")
    if unpacker.problems:
        output.note(*unpacker.problems)
        raise typer.Exit(Exit.BAD)


class _Unpacker:
    """It goes on past a damaged bundle or record, and leaves no file of one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._revocations: list[Signed] = []
        self.runs = 0
        self.problems: list[str] = []
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name in ("runs", "bundles", "documents"):
            (folder / name).mkdir(0o700)

    def export(self, file: BinaryIO, magic: bytes) -> None:
        with self._new("ledger.jsonl") as ledger, self._new("admin.jsonl") as records:
            try:
                for part, chunks in periods.read_parts(file, magic):
                    if part is Part.BUNDLE:
                        self.bundle(chunks)
                    else:
                        self._part(part, b"".join(chunks), ledger, records)
            except Malformed as error:
                self.problems.append(f"The rest of the export is left out: {error}")

    def bundle(self, chunks: Iterable[bytes]) -> None:
        written: list[str] = []
        try:
            self._bundle(chunks, written)
        except (Malformed, Declined, ValueError, OverflowError, RecursionError, FileExistsError) as error:
            for name in written:
                (self._folder / name).unlink()
            self.problems.append(f"{Path(written[0]).stem if written else 'A bundle'} is left out: {error}")
        else:
            self.runs += len(written) - 1

    def _part(self, part: Part, data: bytes, ledger: BinaryIO, records: BinaryIO) -> None:
        try:
            if part is Part.REVOCATION:
                self._revocations.append((data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:]))
            elif part is Part.CHECKPOINT:
                with self._new("checkpoint") as file:
                    file.write(data)
            elif part is Part.LEAF:
                leaf = read_leaf(data)
                fields = asdict(leaf) | {"entry": leaf.entry and leaf.entry.hex(), "v": None}
                ledger.write(_line({key: value for key, value in fields.items() if value}))
            elif part is Part.WITHHELD:
                ledger.write(_line({"kind": "withheld"}))
            elif part is Part.ADMIN:
                records.write(_line(admin.parse(data)))
        except (Malformed, FileExistsError) as error:
            self.problems.append(f"A part of the kind `{part.name.lower()}` is left out: {error}")

    def _bundle(self, chunks: Iterable[bytes], written: list[str]) -> None:
        """The bundle gets the export's revocations, or `verify` would trust keys that `audit` refuses."""
        revocations, stream = open_bundle(chunks)
        writer = BundleWriter([*revocations, *self._revocations])

        def new(name: str) -> BinaryIO:
            file = self._new(name)
            written.append(name)
            return file

        with ExitStack() as files:
            for heading, pieces in by_run(stream):
                if not RUN_ID.fullmatch(heading.run):
                    raise Malformed(f"{quoted(heading.run)} is not the id of a run")
                if not written:
                    whole = files.enter_context(new(f"bundles/{heading.run}.bundle"))
                with new(f"runs/{heading.run}.jsonl") as journal:
                    coordinator = ""
                    for piece in pieces:
                        whole.writelines(writer.add(heading, piece))
                        for body, payload in piece.bodies():
                            coordinator = body.coordinator or coordinator
                            journal.write(_line(_entry(body, payload, coordinator)))
                            self._documents(body, piece)
            whole.write(writer.finish())

    def _documents(self, body: Body, piece: Journal) -> None:
        pinned = body.objects if body.kind in (Kind.START, Kind.MIGRATE) else ()
        for source in filter(None, map(piece.objects.get, pinned)):
            if not (self._folder / (name := f"documents/{digest(source).hex()}.json")).exists():
                with self._new(name) as file:
                    file.write(source)

    def _new(self, name: str) -> BinaryIO:
        return open(self._folder / name, "xb", opener=partial(os.open, mode=0o600))


def _entry(body: Body, salted: bytes | None, coordinator: str) -> dict[str, Any]:
    """As `journal --json` gives it, with the payload."""
    from cellmesh.cell.service.runs.views import entry_view

    detail, payload = (
        (body.detail, b"null") if salted is None else private_details.split(body.kind, body.detail, salted)
    )
    view = asdict(entry_view(replace(body, detail=detail), coordinator, with_initiators=True))
    redacted = salted is None and body.payload_hash is not None
    return {"run": body.run, **view, "payload": msgspec.json.decode(payload), "redacted": redacted}


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
