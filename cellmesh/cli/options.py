"""Options and arguments that several commands share."""

import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.requests import MAX_KEY
from cellmesh.cell.config import Config, configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.data import parse_text, read_data
from cellmesh.dsl.faults import DocumentError, quoted
from cellmesh.dsl.values import Json, is_one_line

WHERE = "Which mesh"
"""The help panel of the options that find a mesh."""

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
By = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="Who decided, for the journal. Not proven.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The id of a run.")]
Source = Annotated[str, typer.Argument(metavar="FILE|NAME", help="A document, or a published name.")]
Input = Annotated[
    str | None, typer.Option(metavar="JSON|@FILE", help="The run's input. A file may be JSON or YAML.")
]


def _checked_key(key: str | None) -> str | None:
    """The mesh checks it too, but by then a home has been made."""
    if key is not None and not (0 < len(key) <= MAX_KEY and is_one_line(key)):
        raise Invalid(f"--key must be 1 to {MAX_KEY} printable characters")
    return key


Key = Annotated[
    str | None, typer.Option(metavar="TEXT", callback=_checked_key, help="The same key gives the same run.")
]


@dataclass(frozen=True)
class Place:
    """Where a mesh keeps its state. For commands that need the home or the store itself."""

    folder: Annotated[
        str | None,
        typer.Option(
            "--home",
            metavar="FOLDER",
            help="Keys and the default store. Default: CELLMESH_HOME, else .cellmesh",
            rich_help_panel=WHERE,
        ),
    ] = None
    store: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="An SQLite file or etcd://HOST:PORT. Default: CELLMESH_STORE, else the home's.",
            rich_help_panel=WHERE,
        ),
    ] = None
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A cell's settings, which flags override.", rich_help_panel=WHERE),
    ] = None

    @property
    def home(self) -> Home:
        """It may not exist: only `home.create()` makes it."""
        return Home(self.folder) if self.folder else Home.default()

    def settings(self, **overrides: Any) -> Config:
        return configure(self.config, store=self.store, **overrides)

    def storage(self) -> AbstractAsyncContextManager[Storage]:
        return connected(self.home, self.settings())

    def flags(self) -> list[str]:
        """What another command needs in order to find the same mesh."""
        folder = self.folder or os.environ.get("CELLMESH_HOME")
        given = {"--home": folder, "--store": self.store, "--config": self.config}
        return [word for flag, value in given.items() if value for word in (flag, str(value))]


def json_value(text: str | None, option: str) -> Json:
    """The value of an option that takes JSON, or `@FILE` for a JSON or YAML file."""
    if text is None:
        return None
    if text.startswith("@"):
        return read_data(Path(text[1:]).expanduser())
    try:
        parsed = parse_text(text, f"{option}.json")
        faults = parsed.faults
    except DocumentError as error:
        faults = error.faults
    if faults:
        where = f" at line {faults[0].line}, column {faults[0].column}" if faults[0].line else ""
        raise Invalid(f"{option}{where}: {faults[0].message}. Give JSON, such as '{{\"a\": 1}}', or @FILE")
    return parsed.data


def pairs(texts: Iterable[str] | None, option: str) -> dict[str, str] | None:
    """The values of a repeatable KEY=VALUE option. None if it was not given."""
    found: dict[str, str] = {}
    for text in texts or ():
        key, _, value = text.partition("=")
        if not key or not value:
            raise Invalid(f"{option} takes KEY=VALUE, not {quoted(text)}")
        if found.setdefault(key, value) != value:
            raise Invalid(f"{option} gives {quoted(key)} two values: keep one")
    return found or None
