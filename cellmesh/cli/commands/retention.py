"""`cellmesh retention`."""

from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import MAX_DAYS, Policy, Retention
from cellmesh.coordinator.runs import clock
from cellmesh.journal.certificates import Untrusted

app = typer.Typer()
_group = typer.Typer(help="How long the mesh keeps finished runs, start keys and message ids.")
app.add_typer(_group, name="retention", rich_help_panel=Panel.MESH)

FOREVER = "forever"


@command(_group)
async def show(place: Place, as_json: AsJson = False) -> None:
    """Print the mesh's retention policy."""
    async with place.storage() as storage:
        policy, _ = await retention_policy.read(storage)
    _show(policy, as_json)


@command(_group)
async def set_(
    place: Place,
    finished_run_days: Annotated[
        str | None, typer.Option(metavar=f"DAYS|{FOREVER}", help="From its end until a run is deleted.")
    ] = None,
    start_key_days: Annotated[
        str | None, typer.Option(metavar="DAYS", help="From a run's end until its key starts a new one.")
    ] = None,
    message_id_days: Annotated[
        str | None, typer.Option(metavar="DAYS", help="From a send until its id is a new message.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Although runs are already that old.")] = False,
    as_json: AsJson = False,
) -> None:
    """Sign the policy with the root's key, for all cells and tenants. Windows that are not given stay."""
    from cellmesh.coordinator.lifecycle.retention import count_outlived

    given = {
        "finished_run_days": finished_run_days,
        "start_key_days": start_key_days,
        "message_id_days": message_id_days,
    }
    changes = {name: _days(name, text) for name, text in given.items() if text is not None}
    if not changes:
        raise Invalid("give --finished-run-days, --start-key-days or --message-id-days")
    root_key = place.home.root_key("set the retention policy")
    async with place.storage() as storage:
        try:
            old, _ = await retention_policy.read(storage)
        except Untrusted:
            if len(changes) < len(given):
                raise
            old = Policy(storage.trust.mesh)
        windows = msgspec.structs.replace(old.windows, **changes)
        asks = "finished_run_days" in changes and not yes
        if asks and (doomed := await count_outlived(storage.store, windows, clock.now())):
            raise Conflict(
                f"the next sweep would delete {output.count(doomed, 'run')} for good, so nothing was "
                "changed: give --yes if you mean that"
            )
        _show(await retention_policy.publish(storage, root_key, windows, after=old.time), as_json)


def _days(name: str, text: str) -> float | None:
    may_be_endless = name == "finished_run_days"
    try:
        days = None if may_be_endless and text == FOREVER else float(text)
        msgspec.convert({name: days}, Retention)
    except ValueError:
        wanted = f"a number of days above 0 and up to {MAX_DAYS:,}" + may_be_endless * f", or `{FOREVER}`"
        raise Invalid(f"--{name.replace('_', '-')} takes {wanted}") from None
    return days


def _show(policy: Policy, as_json: bool) -> None:
    windows = msgspec.structs.asdict(policy.windows)
    signed = datetime.fromtimestamp(policy.time / 1000, UTC) if policy.time else None
    if as_json:
        output.emit(windows | {"set": signed})
    else:
        output.say(
            *(f"{name}: {FOREVER if days is None else f'{days:g}'}" for name, days in windows.items()),
            "These are the defaults." if signed is None else f"Signed by the root, {output.when(signed)}.",
        )
