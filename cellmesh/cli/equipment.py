"""The options of the cell inside a command, and starting its workers."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated

import typer

from cellmesh.cell.config import Config
from cellmesh.cell.runtime.skill_hosts import started
from cellmesh.cell.worker.skills import Skills
from cellmesh.cli import output
from cellmesh.cli.options import Place, pairs

CELL = "The embedded cell"


@dataclass(frozen=True)
class Equipment:
    """The options of the embedded cell."""

    skills: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py|MODULE", help="Where skills are. Repeatable.", rich_help_panel=CELL),
    ] = None
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Processes for the skills. Default: 1", rich_help_panel=CELL),
    ] = None
    release: Annotated[
        str | None, typer.Option(metavar="NAME", help="A name for the skills' code.", rich_help_panel=CELL)
    ] = None
    slots: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Steps at once. Default: 64", rich_help_panel=CELL)
    ] = None
    topology: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Where this machine is. Repeatable.", rich_help_panel=CELL),
    ] = None
    clearance: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="Default: the highest.", rich_help_panel=CELL)
    ] = None

    def settings(self, place: Place) -> Config:
        return place.settings(
            workers=self.workers,
            release=self.release,
            slots=self.slots,
            topology=pairs(self.topology, "--topology"),
            clearance=self.clearance,
        )

    def started(self, settings: Config) -> AbstractAsyncContextManager[Skills]:
        output.reserve_stdout()
        return started(settings, self.skills or ())

    def flags(self) -> list[str]:
        given = {
            "--skills": self.skills,
            "--workers": [self.workers],
            "--release": [self.release],
            "--slots": [self.slots],
            "--topology": self.topology,
            "--clearance": [self.clearance],
        }
        return [
            word
            for flag, values in given.items()
            for each in values or ()
            if each
            for word in (flag, str(each))
        ]
