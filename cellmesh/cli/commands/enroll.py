"""Certifying the keys of cells, pools and people. Only taking a role away needs the store."""

from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home import records
from cellmesh.cell.home.connect import LEDGER
from cellmesh.cell.home.folder import ENROLLED_DAYS, Home
from cellmesh.cell.home.key_files import HomeError, certificates_in_text, read_file, write_file
from cellmesh.cell.home.rotation import keep_revocation
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.runs.views import moment
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson, Place, pairs
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Certificate, Purpose, parse
from cellmesh.journal.keys import public_from_text
from cellmesh.journal.store.contract import StoreError

app = typer.Typer()


@command(app, Panel.MESH)
async def enroll(
    place: Place,
    cell: Annotated[str | None, typer.Option(metavar="NAME", help="Enrol one cell.")] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="One key for all cells NAME-anything.")
    ] = None,
    person: Annotated[str | None, typer.Option(metavar="NAME", help="Enrol someone who votes.")] = None,
    ledger: Annotated[bool, typer.Option("--ledger", help="Enrol the key that signs checkpoints.")] = False,
    topology: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    clearance: Annotated[str | None, typer.Option(metavar="LEVEL", help="Default: the lowest.")] = None,
    role: Annotated[list[str] | None, typer.Option("--role", metavar="ROLE", help="Repeatable.")] = None,
    days: Annotated[int, typer.Option(metavar="N", help="How long it is valid.")] = ENROLLED_DAYS,
    request: Annotated[
        bool, typer.Option("--request", help="Only make the key here, and a file to take to the root.")
    ] = False,
    public: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Certify the key that --request made elsewhere.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write the files that the holder's home needs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have the root certify a cell, a pool of cells, a person or the ledger. It works offline."""
    named = [(Purpose.CELL, cell), (Purpose.CELL, pool), (Purpose.PERSON, person)]
    chosen = [(kind, name) for kind, name in named if name is not None] + [(Purpose.LEDGER, LEDGER)] * ledger
    if len(chosen) != 1:
        raise Invalid("say whom to enrol, with exactly one of --cell, --pool, --person and --ledger")
    (purpose, name), home = chosen[0], place.home
    if role and purpose is not Purpose.PERSON:
        raise Invalid("--role goes with --person")
    if (topology or clearance) and purpose is not Purpose.CELL:
        raise Invalid("--topology and --clearance go with --cell or --pool")
    if request:
        if topology or clearance or role or public or out:
            raise Invalid("--request only makes a key: give the other options where the root's key is")
        return _request(home, purpose, name, as_json)

    former = _roles(home, name) if purpose is Purpose.PERSON else set()
    data = home.create().enroll(
        purpose,
        name,
        public=_public_key(home, purpose, name, public),
        topology=pairs(topology, "--topology"),
        clearance=clearance,
        roles=role or (),
        pool=pool is not None,
        days=days,
        act=Act.ENROLL,
    )
    file, until = home.file(purpose, name, ".cert"), moment(parse(data).not_after)
    if lost := former - set(role or ()):
        await _withdraw(place, parse(data), lost)
    if out is not None:
        _pack(home, Home(out), purpose, name, with_key=public is None)
    if as_json:
        return output.emit({"purpose": purpose, "name": name, "certificate": str(file), "until": until})
    whom = "ledger" if ledger else f"{'pool' if pool else purpose} {name}"
    output.say(f"Enrolled the {whom} until {output.when(until)}: {file}")
    if out is not None:
        output.say(f"Copy what is in {out} into the holder's home." + " It has a private key." * (not public))
    return None


def _roles(home: Home, name: str) -> set[str]:
    held = read_file(home.file(Purpose.PERSON, name, ".cert"), certificates_in_text)
    return set(parse(held[0]).roles) if held else set()


async def _withdraw(place: Place, certificate: Certificate, lost: set[str]) -> None:
    """The person may have kept the older certificate, so only the store can take a role away."""
    name, roles = certificate.name, ", ".join(sorted(lost))
    otherwise = f"run `cellmesh admin people add {name}` there, with a --role for each role that they keep"
    try:
        async with place.storage() as storage:
            await directory.recertify(storage, certificate)
    except StoreError as error:
        raise StoreError(
            f"{name} is enrolled, but the mesh was not told that they lost {roles} ({error}): {otherwise}"
        ) from None
    output.note(f"{name} lost {roles} in this home's store. If the mesh uses another store, {otherwise}.")


def _request(home: Home, purpose: Purpose, name: str, as_json: bool) -> None:
    file = home.make_key(purpose, name)
    if as_json:
        output.emit({"purpose": purpose, "name": name, "public": str(file)})
    else:
        output.say(f"Made a key for {name}. Take {file} to the root, and enrol it there with --public FILE.")


def _public_key(home: Home, purpose: Purpose, name: str, file: Path | None) -> bytes | None:
    if file is None:
        if home.is_key_elsewhere(purpose, name):
            raise HomeError(f"the key of {name!r} is kept elsewhere: give its .pub file with --public")
        return None
    if (public := read_file(file, public_from_text)) is None:
        raise HomeError(f"there is no file {file}: give the one that `cellmesh enroll --request` made")
    return public


def _pack(home: Home, other: Home, purpose: Purpose, name: str, with_key: bool) -> None:
    if other.exists and other.trust().mesh != home.trust().mesh:
        raise HomeError(f"{other.path} is the home of another mesh: give --out an empty folder")
    write_file(other.root_public_file, home.root_public_file.read_text(encoding="utf-8"), replace=True)
    for signed in other.trust().knowing(home.trust().revocations).revocations:
        keep_revocation(other, signed)
    if purpose is not Purpose.PERSON:  # So that a root which never sees the store has its acts recorded.
        records.pack(home.records_folder, other.records_folder)
    for suffix, mode in {".cert": 0o644, **({".key": 0o600} if with_key else {})}.items():
        text = home.file(purpose, name, suffix).read_text(encoding="utf-8")
        write_file(other.file(purpose, name, suffix), text, replace=True, mode=mode)
