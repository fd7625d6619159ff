"""The client contract over HTTP."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohttp import web

    from cellmesh.cell.api.settings import ApiSettings
    from cellmesh.cell.runtime.cell import Cell
    from cellmesh.coordinator.runs.storage import Storage


def mount(app: web.Application, storage: Storage, cell: Cell, settings: ApiSettings) -> None:
    """Add `/v1/`, `/oauth/token`, `/hooks/`, `/mcp`, `/openapi.json` and `/reference`.

    Raises `SecretError`.
    """
    # Every command reads `settings` from this package, and few of them serve HTTP.
    from cellmesh.cell.api.routes import Api

    Api(storage, cell, settings).mount(app)
