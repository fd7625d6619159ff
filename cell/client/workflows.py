"""The operations that look into a published workflow."""

from typing import Annotated

from msgspec import Meta

from cellmesh.cell.client.inspection import RunGraph
from cellmesh.cell.client.operations import Request, operation
from cellmesh.cell.client.requests import Tag
from cellmesh.cell.client.views import Definition, Scope


@operation("versions", Scope.READ, "GET /v1/workflows/versions")
class ListVersions(Request[list[Definition]], frozen=True):
    """List the versions that are kept of the workflow `name`, newest first. Raises `NotFound`."""

    name: Tag


@operation("workflow_graph", Scope.READ, "GET /v1/workflows/graph")
class GetWorkflowGraph(Request[RunGraph], frozen=True):
    """Get the nodes and edges of a `version` of the workflow `name`, or of its latest. Raises `NotFound`."""

    name: Tag
    version: Annotated[int, Meta(ge=1, le=2**31)] | None = None
