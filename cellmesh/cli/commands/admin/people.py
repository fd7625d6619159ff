"""`cellmesh admin people`."""

from typing import Annotated

import typer

from cellmesh.cell.wire.errors import NotFound
from cellmesh.cell.wire.views import Person
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.options import AsJson

app = typer.Typer(help="The people whom callers may speak for.")

Name = Annotated[str, typer.Argument(help="The person's account name.")]


@command(app)
async def add(
    name: Name,
    target: Target,
    roles: Annotated[list[str] | None, typer.Option("--role", help="Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a person, or replace the roles of one."""
    async with target.client(create=True) as mesh:
        _show([await mesh.save_person(name, roles=roles or ())], as_json)


@command(app)
async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tenant's people."""
    async with target.client() as mesh:
        _show(await mesh.people(), as_json)


@command(app)
async def block(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Refuse every proof of this person from now on, signed votes too."""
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
    """Remove a person. The votes that they have cast stand."""
    async with target.client() as mesh:
        await mesh.remove_person(name)
    if as_json:
        output.emit({"removed": name})
    else:
        output.say(f"removed the person {name}")


def _show(people: list[Person], as_json: bool) -> None:
    if as_json:
        output.emit(people)
    else:
        rows = ((each.name, " ".join(each.roles), "yes" if each.blocked else "no") for each in people)
        output.table(("name", "roles", "blocked"), rows)
