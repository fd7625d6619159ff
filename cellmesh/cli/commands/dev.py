"""A mesh on this machine, in one command."""

import asyncio
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.client.views import Scope
from cellmesh.cell.config import MAX_WORKERS, ConfigError
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.cell import until_signalled
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import Place, json_value
from cellmesh.coordinator.core.origin import DEFAULT_TENANT, Status
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import Json
from cellmesh.journal.records import Kind

MAX_CELLS = 32
DEVELOPER = "developer"
READY = " is ready at "
"""In the line that a cell logs once it serves, just before its URL."""
SHOWN = (Kind.START, Kind.COMPLETED, Kind.FAILED, Kind.TAKEOVER, Kind.SEAL)

app = typer.Typer()


@command(app, Panel.MESH)
async def dev(
    place: Place,
    cells: Annotated[int, typer.Option(metavar="N", min=1, max=MAX_CELLS, help="How many cells.")] = 3,
    skills: Annotated[list[str] | None, typer.Option(metavar="FILE.py|MODULE", help="Repeatable.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="Of each cell. Default: 1.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65_000, help="Of the first cell; 0 picks any. Default: 7400, or 0 with --run."
        ),
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this document on the mesh, verify it and stop.")
    ] = None,
    input: Annotated[str | None, typer.Option(metavar="JSON|@FILE", help="For --run.")] = None,
) -> None:
    """Run a local mesh, a process for each cell, until Ctrl-C. Kill a cell to see its peers take over."""
    config, given = place.settings(), json_value(input, "--input")
    if config.advertise is not None:
        raise ConfigError(
            "the cells of `dev` cannot share one `advertise` address: remove it from the config"
        )
    clearance = config.clearance or place.home.create().trust().levels[-1]
    first = port if port is not None else 0 if run else 7400
    shared = [*place.flags(), "--clearance", clearance, *(f"--skills={each}" for each in skills or ())]
    shared += [f"--workers={workers}"] if workers else []
    flags = {f"cell-{n + 1}": [*shared, f"--listen=127.0.0.1:{first and first + n}"] for n in range(cells)}

    async def serve() -> None:
        async with _local_mesh(flags) as (url, followers):
            all_gone = asyncio.create_task(asyncio.wait(followers))
            if run is None:
                output.say("", await _invitation(place, url))
                output.say("The mesh is ready. Try `cellmesh cells`; Ctrl-C stops it.")
                await all_gone
            else:
                async with place.storage() as storage:
                    showing = asyncio.create_task(_show_run(storage, run, given))
                    try:
                        await asyncio.wait([showing, all_gone], return_when=asyncio.FIRST_COMPLETED)
                    finally:
                        showing.cancel()
                    if showing.done():
                        return showing.result()
            output.note("Every cell has ended.")
            raise typer.Exit(Exit.BAD)

    await until_signalled(asyncio.create_task(serve()))


async def _invitation(place: Place, url: str) -> str:
    """Whoever runs `dev` holds the store, so the link gives them nothing that they lack."""
    if DEFAULT_TENANT in place.settings().api.sign_in.providers:
        return f"Console: {url}/"
    async with place.storage() as storage:
        mesh = LocalClient(storage)
        await mesh.save_person(DEVELOPER, scopes=list(Scope))
        link = await mesh.sign_in_link(DEVELOPER)
    return (
        f"Console, signed in as {DEVELOPER} (works once, for {link.expires_in // 60} min): {url}{link.path}"
    )


@asynccontextmanager
async def _local_mesh(flags: dict[str, list[str]]) -> AsyncIterator[tuple[str, list[asyncio.Task[None]]]]:
    """Gives the first cell's URL, and a task for each cell, which ends when the cell does."""
    processes: list[Process] = []
    followers: list[asyncio.Task[None]] = []
    urls: dict[str, asyncio.Future[str | None]] = {}
    try:
        for name, own in flags.items():
            processes.append(await _spawn(name, own))
            urls[name] = asyncio.get_running_loop().create_future()
            followers.append(asyncio.create_task(_follow(name, processes[-1], urls[name])))
        rows = []
        for (name, ready), process in zip(urls.items(), processes, strict=True):
            if (url := await ready) is None:
                raise ConfigError(f"{name} could not start: its reason is above")
            rows.append([name, process.pid, url])
        output.table(["cell", "pid", "url"], rows)
        yield str(rows[0][-1]), followers
    finally:
        try:
            for process in processes:
                if process.stdin is not None:
                    process.stdin.close()
            await asyncio.gather(*followers)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    process.kill()


async def _spawn(name: str, flags: Sequence[str]) -> Process:
    """In a session of its own, so that Ctrl-C reaches it once, through us."""
    program = [sys.executable, "-P", "-u", "-m", "cellmesh"]
    return await asyncio.create_subprocess_exec(
        *[*program, "cell", "--until-eof", "--name", name, *flags],
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        start_new_session=True,
    )


async def _follow(name: str, process: Process, url: asyncio.Future[str | None]) -> None:
    while process.stdout is not None and not process.stdout.at_eof():
        with suppress(ValueError):  # A line past the reader's limit is left out.
            line = (await process.stdout.readline()).decode(errors="replace").rstrip()
            if READY in line and not url.done():
                url.set_result(line.split()[-1])
            elif line:
                output.note(f"{name} | {line}")
    if (status := await process.wait()) != 0:
        output.note(f"{name} was killed by signal {-status}" if status < 0 else f"{name} ended with {status}")
    if not url.done():
        url.set_result(None)


async def _show_run(storage: Storage, file: Path, given: Json) -> None:
    from cellmesh.coordinator.audit.replay import verify

    mesh = LocalClient(storage)
    ended = await mesh.wait((await mesh.start(file, given, anonymous=True)).id)
    entries = [entry async for entry in mesh.journal(ended.id) if entry.kind in SHOWN]
    output.say("")
    output.table(
        ["seq", "cell", "entry", "node", "attempt"],
        [[e.seq, e.cell, e.kind, e.node, e.attempt] for e in entries],
    )
    report = verify(await mesh.export(ended.id), storage.trust)
    signers = " and ".join(dict.fromkeys(name for each in report.runs for name in each.coordinators))
    output.say("", f"Run {ended.id} {ended.status}:", *output.pretty(ended.error or ended.output))
    output.say(f"Its journal verifies as {report.verdict}, signed by {signers}.")
    if ended.status is not Status.COMPLETED or report.problem is not None:
        raise typer.Exit(Exit.BAD)
