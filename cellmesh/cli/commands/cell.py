"""Running a cell that serves its peers and clients."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from cellmesh.cell.skills import gather
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import Place, pairs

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
    topology: Annotated[list[str] | None, _option("KEY=VALUE", "A certified label. Repeatable.")] = None,
    clearance: Annotated[str | None, _option("LEVEL", "Its certified level. Default: the lowest.")] = None,
    gpu: Annotated[bool | None, typer.Option("--gpu/--no-gpu", help="It has a GPU.")] = None,
    model: Annotated[list[str] | None, _option("NAME", "A model that it serves. Repeatable.")] = None,
    data: Annotated[list[str] | None, _option("NAME", "A data set that it holds. Repeatable.")] = None,
    cost: Annotated[float | None, _option("NUMBER", "Cheaper cells are preferred. Default: 1.")] = None,
    slots: Annotated[int | None, _option("N", "Steps that it runs at once. Default: 64.")] = None,
    lease_ttl: Annotated[float | None, _option("SECONDS", "Until peers take over. Default: 5.")] = None,
) -> None:
    """Run a cell of the mesh. SIGTERM or Ctrl-C hands its runs over, and a second one stops it at once."""
    from cellmesh.cell.server import Server

    config = place.settings(
        name=name,
        listen=listen,
        advertise=advertise,
        skills=skills or None,
        topology=pairs(topology, "--topology"),
        clearance=clearance,
        gpu=gpu,
        model=model or None,
        data=data or None,
        cost=cost,
        slots=slots,
        lease_ttl=lease_ttl,
    )
    log_to_stderr()
    await until_signalled(Server(place.home, config, gather(config.skills)).serve())


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return output.printable(super().formatMessage(record))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s"))
    log = logging.getLogger("cellmesh")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Each SIGTERM or SIGINT cancels the work, and work that ends by that has ended well."""
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
