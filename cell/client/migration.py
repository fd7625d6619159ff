"""Moving a live run to another document."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import operation
from cellmesh.cell.client.requests import OfRun, Sources, Tag
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json


class MigrationOutcome(StrEnum):
    MIGRATED = "migrated"
    UNCHANGED = "unchanged"
    """The run follows that document already."""
    POSSIBLE = "possible"
    REFUSED = "refused"
    """These two answer a dry run."""


class Migration(Struct, frozen=True):
    """The `outcome` of moving a `run` to a document: what that `changes`, or else the `refusals`."""

    run: str
    workflow: str
    digest: str
    """The name and the SHA-256 of the new document."""
    outcome: MigrationOutcome
    changes: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()


@operation("migrate", Scope.ADMIN, "POST /v1/runs/{run}/migrate")
class Migrate(OfRun[Migration], frozen=True, kw_only=True):
    """Move a live `run` to a published `workflow`, a `document` or `sources`. A repeat changes nothing."""

    workflow: Tag | None = None
    document: Annotated[Json, Meta(description="A workflow document, as JSON.")] = None
    sources: Sources | None = None
    dry_run: Annotated[bool, Meta(description="Only say what would change, or why it is refused.")] = False
