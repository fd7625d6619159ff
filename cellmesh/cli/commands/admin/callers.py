"""`cellmesh admin callers`."""

from typing import Annotated

import typer

from cellmesh.cell.client.requests import ACCOUNT
from cellmesh.cell.client.views import Caller, Credentials, Scope
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.options import AsJson
from cellmesh.executors.details import Scheme

app = typer.Typer(help="The programs that may call the mesh over HTTP.")

Name = Annotated[str, typer.Argument(help="The caller's name.")]
Scopes = Annotated[list[Scope] | None, typer.Option("--scope", help="What it may do. Repeatable.")]
Proofs = Annotated[
    list[Scheme] | None, typer.Option("--proof", help="How it may speak for people. Repeatable.")
]
Return = Annotated[
    str | None, typer.Option(metavar="URL", help="Where people return to after consenting to `presence`.")
]
Lifetime = Annotated[
    int | None,
    typer.Option(metavar="N", help="How long its unused presence keys last. 0: as the config says."),
]
Consent = Annotated[
    bool | None,
    typer.Option("--consent/--no-consent", help="Whether people are asked before it gets their presence."),
]
Clearance = Annotated[
    str | None, typer.Option(metavar="LEVEL", help="The highest level that it reaches. At most your own.")
]
Naming = Annotated[str | None, typer.Option(help="How its names map to people: account, none, or your own.")]


@command(app)
async def add(
    name: Name,
    target: Target,
    scopes: Scopes = None,
    proofs: Proofs = None,
    identity_scheme: Naming = None,
    presence_return: Return = None,
    presence_seconds: Lifetime = None,
    consent: Consent = None,
    clearance: Clearance = None,
    as_json: AsJson = False,
) -> None:
    """Add a caller, by default with the scopes read and drive, and print its secret."""
    async with target.client(create=True) as mesh:
        made = await mesh.add_caller(
            name,
            scopes=scopes or (Scope.READ, Scope.DRIVE),
            proofs=proofs or (),
            identity_scheme=identity_scheme or ACCOUNT,
            presence_return=presence_return,
            presence_seconds=presence_seconds,
            consent=consent is not False,
            clearance=clearance,
        )
    _hand_over(made, as_json)


@command(app)
async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tenant's callers."""
    async with target.client() as mesh:
        _show(await mesh.callers(), as_json)


@command(app)
async def change(
    name: Name,
    target: Target,
    scopes: Scopes = None,
    proofs: Proofs = None,
    no_proofs: Annotated[bool, typer.Option("--no-proofs", help="Withdraw every proof.")] = False,
    identity_scheme: Naming = None,
    presence_return: Return = None,
    presence_seconds: Lifetime = None,
    consent: Consent = None,
    clearance: Clearance = None,
    as_json: AsJson = False,
) -> None:
    """Replace a caller's scopes, proofs, identity scheme, clearance or presence settings."""
    async with target.client() as mesh:
        granted = proofs or ([] if no_proofs else None)
        changed = await mesh.change_caller(
            name,
            scopes=scopes or None,
            proofs=granted,
            identity_scheme=identity_scheme,
            presence_return=presence_return,
            presence_seconds=presence_seconds,
            consent=consent,
            clearance=clearance,
        )
    _show([changed], as_json)


@command(app)
async def rotate(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Print a new secret. The old one and its tokens stop at once."""
    async with target.client() as mesh:
        _hand_over(await mesh.rotate_secret(name), as_json)


@command(app)
async def remove(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Remove a caller. Its tokens stop at once, and its runs go on."""
    async with target.client() as mesh:
        await mesh.remove_caller(name)
    output.answer(as_json, {"removed": name}, f"removed the caller {name}")


def _hand_over(made: Credentials, as_json: bool) -> None:
    if as_json:
        output.emit({"client_id": made.caller.client_id, "client_secret": made.client_secret})
    else:
        output.say(
            f"CELLMESH_CLIENT_ID={made.caller.client_id}", f"CELLMESH_CLIENT_SECRET={made.client_secret}"
        )
        output.note("Keep the secret now: the mesh stores only its hash.")


def _show(callers: list[Caller], as_json: bool) -> None:
    if as_json:
        output.emit(callers)
    else:
        rows = (
            (
                each.client_id,
                " ".join(each.scopes),
                " ".join(each.proofs),
                each.identity_scheme,
                each.clearance,
            )
            for each in callers
        )
        output.table(("client id", "scopes", "proofs", "identity scheme", "clearance"), rows)
