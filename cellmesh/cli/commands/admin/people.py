"""`cellmesh admin people`."""

from typing import Annotated

import typer

from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.requests import LINK_SECONDS, MAX_LINK_SECONDS
from cellmesh.cell.client.views import Person, Scope
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.options import AsJson

app = typer.Typer(help="The people who may sign in, and whom callers may speak for.")

Name = Annotated[str, typer.Argument(help="The person's account name.")]


@command(app)
async def add(
    name: Name,
    target: Target,
    roles: Annotated[list[str] | None, typer.Option("--role", help="Repeatable.")] = None,
    scopes: Annotated[
        list[Scope] | None,
        typer.Option("--scope", help="What they may do with every run, once signed in. Repeatable."),
    ] = None,
    clearance: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="The highest level that they reach. At most your own.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a person, or replace the roles and scopes of one."""
    async with target.client(create=True) as mesh:
        _show(
            [await mesh.save_person(name, roles=roles or (), scopes=scopes or (), clearance=clearance)],
            as_json,
        )


@command(app)
async def link(
    name: Name,
    target: Target,
    at: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where browsers reach the mesh. Default: as its cells say."),
    ] = None,
    minutes: Annotated[
        int, typer.Option(min=1, max=MAX_LINK_SECONDS // 60, help="How long it is good for.")
    ] = LINK_SECONDS // 60,
    as_json: AsJson = False,
) -> None:
    """Print a link that signs a person in once, where their tenant has no OpenID provider."""
    base = at and browser_address(at, "--at").rstrip("/")
    async with target.client() as mesh:
        made = await mesh.sign_in_link(name, seconds=60 * minutes)
    address = base + made.path if base else made.url or _likely_origin(target).rstrip("/") + made.path
    if as_json:
        output.emit({"link": address, "expires_in": made.expires_in})
    else:
        output.say(address)
        output.note(f"Give it to {name} alone: it signs in whoever uses it first, within {minutes} min.")


@command(app)
async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tenant's people."""
    async with target.client() as mesh:
        _show(await mesh.people(), as_json)


@command(app)
async def block(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Refuse every proof of this person, signed votes too, and end their sessions and keys."""
    async with target.client() as mesh:
        _show([await mesh.save_person(name, blocked=True)], as_json)


@command(app)
async def unblock(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Accept a blocked person again."""
    async with target.client() as mesh:
        if all(person.name != name for person in await mesh.people()):
            raise NotFound(f"there is no person {name!r}: `cellmesh admin people list` lists them")
        _show([await mesh.save_person(name, blocked=False)], as_json)


@command(app)
async def remove(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Remove a person, and refuse their key. The votes that they have cast stand."""
    async with target.client() as mesh:
        await mesh.remove_person(name)
    output.answer(as_json, {"removed": name}, f"removed the person {name}")


def _likely_origin(target: Target) -> str:
    if target.address is not None:
        return browser_address(target.address, "--url")
    config = target.settings()
    output.note("No cell is serving, so the link has the address in the config. `--at` gives another.")
    scheme = "http" if config.tls.cert is None else "https"
    return config.api.sign_in.url or config.advertise or f"{scheme}://{config.listen}"


def _show(people: list[Person], as_json: bool) -> None:
    if as_json:
        output.emit(people)
    else:
        rows = (
            (
                each.name,
                " ".join(each.roles),
                " ".join(each.scopes),
                "yes" if each.blocked else "no",
                each.clearance,
            )
            for each in people
        )
        output.table(("name", "roles", "scopes", "blocked", "clearance"), rows)
