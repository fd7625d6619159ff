"""`cellmesh admin`. Each module here has a `typer.Typer` named `app`, and becomes `admin MODULE`."""

import importlib
import pkgutil

import typer

from cellmesh.cli.commands import Panel

app = typer.Typer()
_group = typer.Typer(help="Manage a tenant: its callers, people and more.")
app.add_typer(_group, name="admin", rich_help_panel=Panel.MESH)

for _module in pkgutil.iter_modules(__path__):
    _group.add_typer(importlib.import_module(f"{__name__}.{_module.name}").app, name=_module.name)
