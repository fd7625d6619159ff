"""Running a cell that serves its peers and clients."""

import asyncio
import logging
import signal
import socket
import sys
from typing import Annotated, Any

import typer

from cellmesh.cell.config import Config, LogFormat
from cellmesh.cell.telemetry.logs import JsonLines
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import Place, pairs

ECHO_SECONDS = 2.0

app = typer.Typer()


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@command(app, Panel.MESH)
async def cell(
    place: Place,
    name: Annotated[str | None, typer.Option(help="Unique in the mesh. Default: the host's name.")] = None,
    listen: Annotated[str | None, _option("HOST:PORT", "Default: 127.0.0.1:7400. Port 0 picks one.")] = None,
    advertise: Annotated[str | None, _option("URL", "Where peers reach it. Default: --listen.")] = None,
    skills: Annotated[list[str] | None, _option("FILE.py|MODULE", "Skills to serve. Repeatable.")] = None,
    workers: Annotated[
        int | None, _option("N", "Processes that share the skills' steps. Default: 1.")
    ] = None,
    release: Annotated[str | None, _option("NAME", "A name for the code of its skills.")] = None,
    topology: Annotated[list[str] | None, _option("KEY=VALUE", "A certified label. Repeatable.")] = None,
    clearance: Annotated[str | None, _option("LEVEL", "Its certified level. Default: the lowest.")] = None,
    gpu: Annotated[bool | None, typer.Option("--gpu/--no-gpu", help="It has a GPU.")] = None,
    model: Annotated[list[str] | None, _option("NAME", "A model that it serves. Repeatable.")] = None,
    data: Annotated[list[str] | None, _option("NAME", "A data set that it holds. Repeatable.")] = None,
    cost: Annotated[float | None, _option("NUMBER", "Cheaper cells are preferred. Default: 1.")] = None,
    slots: Annotated[int | None, _option("N", "Steps that it runs at once. Default: 64.")] = None,
    lease_ttl: Annotated[float | None, _option("SECONDS", "Until peers take over. Default: 5.")] = None,
    log_format: Annotated[LogFormat | None, typer.Option(help="Default: text.", show_default=False)] = None,
    until_eof: Annotated[bool, typer.Option("--until-eof", hidden=True)] = False,
) -> None:
    """Run a cell of the mesh. SIGTERM or Ctrl-C hands its runs over, and a second one stops it at once."""
    from cellmesh.cell.runtime.server import Server

    config = place.settings(
        name=name,
        listen=listen,
        advertise=advertise,
        skills=skills or None,
        workers=workers,
        release=release,
        topology=pairs(topology, "--topology"),
        clearance=clearance,
        gpu=gpu,
        model=model or None,
        data=data or None,
        cost=cost,
        slots=slots,
        lease_ttl=lease_ttl,
        log_format=log_format,
    )
    _log_to_stderr(config)
    serving = asyncio.create_task(Server(place.home, config).serve())
    if until_eof:  # `dev` holds the other end, so its cells stop however it ends.
        asyncio.get_running_loop().add_reader(sys.stdin.fileno(), _on_eof, serving)
    await until_signalled(serving)


def _on_eof(serving: asyncio.Task[None]) -> None:
    asyncio.get_running_loop().remove_reader(sys.stdin.fileno())
    serving.cancel()


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return output.printable(super().formatMessage(record))


class _Echoes(logging.Filter):
    """When the store goes away every run says so, and once is enough."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._since = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if abs(record.created - self._since) > ECHO_SECONDS:
            self._said, self._since = set(), record.created
        new = (text := record.getMessage()) not in self._said
        self._said.add(text)
        return new


def _log_to_stderr(config: Config) -> None:
    handler = logging.StreamHandler()
    if config.log_format is LogFormat.JSON:
        handler.setFormatter(JsonLines(config.name or socket.gethostname()))
        logging.getLogger().addHandler(handler)  # For the warnings of libraries.
        logging.captureWarnings(True)
    else:
        handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(_Echoes())
    log = logging.getLogger("cellmesh")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


async def until_signalled(task: asyncio.Task[None]) -> None:
    """Each SIGTERM or SIGINT cancels the task, and a task that ends by that has ended well."""
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
