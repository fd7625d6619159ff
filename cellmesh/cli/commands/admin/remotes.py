"""`cellmesh admin remotes`."""

from typing import Annotated

import typer

from cellmesh.cell.client.remotes import Remote
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.options import AsJson, pairs
from cellmesh.dsl.values import Json

app = typer.Typer(help="The other meshes on which workflows may run children.")

Name = Annotated[str, typer.Argument(help="What documents call it in `remote`.")]


@command(app)
async def save(
    name: Name,
    target: Target,
    address: Annotated[str | None, typer.Option(metavar="URL", help="Where the other mesh answers.")] = None,
    caller: Annotated[str | None, typer.Option(metavar="ID", help="The client id that it gave you.")] = None,
    secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="The secret's name in the config, not its value.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Of each call. Default: 10")
    ] = None,
    default: Annotated[
        bool | None, typer.Option("--default/--not-default", help="For `remote: default`.")
    ] = None,
    disabled: Annotated[
        bool | None, typer.Option("--disable/--enable", help="Stop or allow all calls.")
    ] = None,
    clearance: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="The highest that may go there. Default: the lowest")
    ] = None,
    topology: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Where it is. Repeatable.")
    ] = None,
    notices: Annotated[bool | None, typer.Option("--notices/--no-notices", help="Ask for notices.")] = None,
    notice_rate: Annotated[int | None, typer.Option(metavar="N", help="Notices taken in a second.")] = None,
    presence_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where a browser returns after signing in there.")
    ] = None,
    form_url: Annotated[str | None, typer.Option(metavar="URL", help="Where you show its forms.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a remote or change one, and do the handshake. What is left out stays."""
    async with target.client(create=True, call_remotes=True) as mesh:
        saved = await mesh.save_remote(
            name,
            url=address,
            client_id=caller,
            secret=secret,
            timeout=timeout,
            default=default,
            disabled=disabled,
            clearance=clearance,
            topology=pairs(topology, "--topology"),
            notices=notices,
            notice_rate=notice_rate,
            presence_url=presence_url,
            form_url=form_url,
        )
    if saved.warning is not None:
        output.warn(saved.warning)
    if as_json:
        output.emit(saved)
    else:
        _table([saved.remote])


@command(app)
async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tenant's remotes."""
    async with target.client() as mesh:
        remotes = await mesh.remotes()
    if as_json:
        output.emit(remotes)
    else:
        _table(remotes)


@command(app)
async def workflows(name: Name, target: Target, as_json: AsJson = False) -> None:
    """List the workflows that a remote would start, with their inputs. Those in brackets are optional."""
    async with target.client(call_remotes=True) as mesh:
        found = await mesh.remote_workflows(name)
    if as_json:
        output.emit(found)
    else:
        rows = ((each.name, _inputs(each.inputs), each.description) for each in found)
        output.table(("name", "inputs", "description"), rows)


@command(app)
async def remove(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Remove a remote that no published workflow names and no step waits for."""
    async with target.client() as mesh:
        await mesh.remove_remote(name)
    output.answer(as_json, {"removed": name}, f"removed the remote {name}")


def _inputs(schema: Json) -> str:
    if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
        return "any" if schema is None else "see --json"
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return " ".join(name if name in required else f"[{name}]" for name in properties)


def _table(remotes: list[Remote]) -> None:
    rows = (
        (
            each.name,
            each.url,
            each.client_id,
            " ".join(word for word in ("default", "disabled") if getattr(each, word)),
            "none" if each.partner is None else f"tenant {each.partner.tenant} of mesh {each.partner.mesh}",
        )
        for each in remotes
    )
    output.table(("name", "address", "client id", "marks", "handshake"), rows)
