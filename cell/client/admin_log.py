"""What a tenant's admins and auditors read of its administration."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import Media, OrText, Request, Stream, operation
from cellmesh.cell.client.requests import Cursor, Limit, Moment, Tag
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json
from cellmesh.journal.admin import Act


class AdminEntry(Struct, frozen=True, kw_only=True):
    """An admin record: who changed what, and when."""

    id: str
    time: datetime
    act: Act
    tenant: Annotated[str | None, Meta(description="Null for an act on the whole mesh.")]
    subject: str
    detail: dict[str, Json]
    who: Annotated[str, Meta(description="`by`, `caller` and `user` as one text, or else the signer.")]
    by: str | None
    proof: str | None
    caller: str | None
    user: Annotated[str | None, Meta(description="The login name of a process that held the store.")]
    signer: str
    clearance: str
    leaf: Annotated[int | None, Meta(description="Its place in the ledger, once it has one.")]
    problem: Annotated[str | None, Meta(description="Why its signature does not count.")]


class AdminLog(Struct, frozen=True):
    """Admin records, newest first. Only a null `cursor` means that there are no more."""

    records: list[AdminEntry]
    cursor: str | None
    unread: Annotated[int, Meta(description="Records that are above this call's clearance, or damaged.")]


@operation("admin_log", Scope.ADMIN, "GET /v1/admin/log", audited=True)
class GetAdminLog(Request[AdminLog], frozen=True, kw_only=True):
    """Get up to `limit` admin records of the tenant and of the mesh, newest first, going on from a `cursor`.

    The filters are `act`, `subject`, `actor` (a person, caller or user), `since` and `until`. A page may be
    short and still have a cursor. The scope `audit` allows it too.
    """

    act: OrText[Act] | None = None
    subject: Tag | None = None
    actor: Tag | None = None
    since: Moment | None = None
    until: Moment | None = None
    limit: Limit = 50
    cursor: Cursor | None = None


@operation("export_tenant", Scope.AUDIT, "GET /v1/export", Media.BYTES, lingers=True)
class ExportTenant(Request[Stream[bytes]], frozen=True):
    """Stream the bytes of an export of the tenant's runs and admin records, for `cellmesh audit`.

    Raises `Misplaced` if any of them is above the clearance of the caller or the cell.
    """
