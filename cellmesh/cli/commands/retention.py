"""`cellmesh retention`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cell.client.requests import no_such_run
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.filters import moment
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import MAX_DAYS, LegalHold, Policy, Retention
from cellmesh.coordinator.runs import clock, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Untrusted, check_name

app = typer.Typer()
_group = typer.Typer(help="How long the mesh keeps finished runs, start keys and message ids.")
app.add_typer(_group, name="retention", rich_help_panel=Panel.MESH)

FOREVER = "forever"


@command(_group)
async def show(place: Place, as_json: AsJson = False) -> None:
    """Print the mesh's retention policy and its legal holds."""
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
        if asks and (doomed := await count_outlived(storage, windows, clock.now())):
            raise Conflict(
                f"the next sweep would delete {output.count(doomed, 'run')} for good, so nothing was "
                "changed: give --yes if you mean that"
            )
        _show(await retention_policy.publish(storage, root_key, windows), as_json)


@command(_group)
async def hold(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as a case number. It is kept for ever.")],
    place: Place,
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Of one tenant, each with its children.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Or every run that starts then or later.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="And before then.")] = None,
    as_json: AsJson = False,
) -> None:
    """Place a legal hold: until it is lifted, these runs are neither deleted, redacted nor erased."""
    check_name(name)
    if bool(runs) == (since is not None or until is not None):
        raise Invalid("name the runs to hold, or give a period with --since or --until")
    first = 0 if since is None else _millis(since, "--since")
    last = None if until is None else _millis(until, "--until")
    if last is not None and last <= first:
        raise Invalid("--until must be after --since")
    root_key = place.home.root_key("place a legal hold")
    async with place.storage() as storage:
        tenants = {await _tenant_of(storage, run) for run in set(runs or ())}
        if len(tenants) > 1:
            raise Invalid("the runs are of several tenants: place a hold for each")
        held = LegalHold(
            frozenset(runs or ()), first, last, placed=clock.now(), tenant=next(iter(tenants), None)
        )
        with _refusable():
            await retention_policy.place_hold(storage, root_key, name, held)
    output.answer(as_json, {"name": name, **_hold_facts(held)}, f"Placed the hold {name} on {_covered(held)}")


@command(_group)
async def lift(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the hold.")],
    place: Place,
    as_json: AsJson = False,
) -> None:
    """Lift a legal hold. The next sweep deletes those of its runs that have outlived their window."""
    root_key = place.home.root_key("lift a legal hold")
    async with place.storage() as storage:
        with _refusable():
            await retention_policy.lift_hold(storage, root_key, name)
    output.answer(as_json, {"lifted": name}, f"Lifted the hold {name}")


@contextmanager
def _refusable() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Conflict(str(error)) from None


async def _tenant_of(storage: Storage, run: str) -> str:
    if not RUN_ID.fullmatch(run) or (found := await summaries.read(storage.store, run)) is None:
        raise no_such_run(run)
    return found[0].tenant


def _millis(text: str, option: str) -> int:
    return max(round(moment(text, option).timestamp() * 1000), 0)


def _time(millis: int | None) -> datetime | None:
    return datetime.fromtimestamp(millis / 1000, UTC) if millis else None


def _hold_facts(held: LegalHold) -> dict[str, object]:
    times = {"since": held.since, "until": held.until, "placed": held.placed}
    return {"runs": sorted(held.runs), **{name: _time(each) for name, each in times.items()}}


def _covered(held: LegalHold) -> str:
    if held.runs:
        return output.count(len(held.runs), "run")
    ends = (("from", _time(held.since)), ("before", _time(held.until)))
    return " ".join(["the runs that start", *(f"{word} {output.when(at)}" for word, at in ends if at)])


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
    signed = _time(policy.time)
    if as_json:
        holds = {name: _hold_facts(each) for name, each in policy.holds.items()}
        output.emit(windows | {"set": signed, "holds": holds})
    else:
        output.say(
            *(f"{name}: {FOREVER if days is None else f'{days:g}'}" for name, days in windows.items()),
            *(f"hold {name}: {_covered(each)}" for name, each in policy.holds.items()),
            "These are the defaults." if signed is None else f"Signed by the root, {output.when(signed)}.",
        )
