"""A file for each cell stands in for the service in its region.

A version is healthy from its third probe on, unless its name ends in `-bad-` and the cell's name.
"""

import json
from pathlib import Path
from typing import Any

import cellmesh


def _service(**changes: object) -> dict[str, Any]:
    file = Path(f"service-{cellmesh.context().cell}.json")
    service = json.loads(file.read_text()) if file.exists() else {"version": "1.0"}
    if changes:
        file.write_text(json.dumps(service | changes))
    return dict(service | changes)


@cellmesh.skill
def deploy(version: str) -> None:
    service, run = _service(), cellmesh.context().run
    if service.get("release") != run:
        _service(version=version, previous=service["version"], release=run, probes=0)


@cellmesh.skill
def probe() -> dict[str, object]:
    cell = cellmesh.context().cell
    service = _service(probes=_service()["probes"] + 1)
    healthy = service["probes"] >= 3 and not service["version"].endswith(f"-bad-{cell}")
    return {"cell": cell, "version": service["version"], "error_rate": 0.002 if healthy else 0.2}


@cellmesh.skill
def roll_back() -> None:
    service = _service()
    if service.get("release") == cellmesh.context().run:
        _service(version=service["previous"])
