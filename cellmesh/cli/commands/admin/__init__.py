"""`cellmesh admin`. Each module here has a `typer.Typer` named `app`, and becomes `admin MODULE`."""

import importlib
import pkgutil

import typer

from cellmesh.cli.commands import Panel

app = typer.Typer()
_group = typer.Typer(help="Manage a tenant: its callers, people and more.")
app.add_typer(_group, name="admin", rich_help_panel=Panel.MESH)

for _module in pkgutil.iter_modules(__path__):
    _app = importlib.import_module(f"{__name__}.{_module.name}").app
    # One with no help of its own is a single command, and not a group.
    _group.add_typer(_app, name=_module.name if isinstance(_app.info.help, str) else None)
