"""The `cellmesh` command. Every module in `commands` has a `typer.Typer` named `app`, and is found here."""

import importlib
import pkgutil
import sys
from typing import Annotated, NoReturn

import typer

from cellmesh.cli import commands, errors, output
from cellmesh.cli.commands import Panel
from cellmesh.startup import importing


def main() -> NoReturn:
    arguments = sys.argv[1:] or ["--help"]
    output.prepare_streams()
    with errors.reported(as_json="--json" in arguments):
        with importing():
            program = _program(arguments[0])
        status = program(arguments, prog_name="cellmesh", standalone_mode=False)
    sys.exit(status or 0)


def _program(wanted: str) -> typer.Typer:
    """With only the module that has the wanted command, if one has it: building them all is slow."""
    program = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
        callback=_cellmesh,
    )
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    apps: list[typer.Typer] = []
    for name in sorted(names, key=lambda name: name != wanted):
        app = importlib.import_module(f"{commands.__name__}.{name}").app
        if any(each.name == wanted for each in [*app.registered_commands, *app.registered_groups]):
            apps = [app]
            break
        apps.append(app)
    panels: list[str | None] = [*Panel]
    entries = [each for app in apps for each in app.registered_commands]
    program.registered_commands = sorted(
        entries, key=lambda each: panels.index(each.rich_help_panel) if each.rich_help_panel in panels else 0
    )
    program.registered_groups = [each for app in apps for each in app.registered_groups]
    return program


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.say(f"cellmesh {version('cellmesh')}")
        raise typer.Exit


def _cellmesh(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Durable workflows across a mesh of cells, with a signed journal that an outsider can verify.

    Exit status: 0 good, 1 the run or the verdict is bad, 2 the call or the document is wrong.
    """
