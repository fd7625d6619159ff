"""Durable workflows with a signed journal. The names in `__all__` are the public Python face."""

from pathlib import Path

# A wheel has `dsl`, `journal` and the rest inside this package. A checkout has them beside it.
if not Path(__file__).with_name("dsl").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from cellmesh.cell.service.errors import ClientError, Conflict, Invalid, NotFound
from cellmesh.cell.service.views import Run, Step
from cellmesh.coordinator.core.origin import Status
from cellmesh.dsl.expr import ExpressionError, evaluate
from cellmesh.dsl.load import DocumentError
from cellmesh.embedded import open
from cellmesh.executors.effects.skills import context, skill
from cellmesh.executors.ports import Context, Rejected, Transient, Uncertain
from cellmesh.journal.store.contract import StoreError

__all__ = [
    "ClientError",
    "Conflict",
    "Context",
    "DocumentError",
    "ExpressionError",
    "Invalid",
    "NotFound",
    "Rejected",
    "Run",
    "Status",
    "Step",
    "StoreError",
    "Transient",
    "Uncertain",
    "context",
    "evaluate",
    "open",
    "skill",
]
