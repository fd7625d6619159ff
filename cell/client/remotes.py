"""The operations by which meshes are joined: managing remotes, and what one mesh asks of another."""

from collections.abc import Collection
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.operations import Request, operation
from cellmesh.cell.client.requests import MAX_KEY, MAX_NAMES, OfRun, Tag
from cellmesh.cell.client.views import Definition, Scope
from cellmesh.coordinator.runs.remote_links import RunId, Sequence, Standing
from cellmesh.executors.subgraph import RemoteName
from cellmesh.journal.store.options import is_loopback

WIRE = 1
OLDEST_WIRE = 1
"""Two meshes work together if each one's `WIRE` is at least the other's `OLDEST_WIRE`."""
NOTICE_PATH = "/notices/"

Address = Annotated[str, Meta(min_length=1, max_length=2048)]
Version = Annotated[int, Meta(ge=1, le=1_000_000)]


class Remote(Struct, frozen=True, kw_only=True):
    """Another mesh, on which this tenant's workflows may run children."""

    name: str
    url: str
    client_id: str
    secret: str
    """The name of a secret in the cells' config, never its value."""
    timeout: float = 10
    default: bool = False
    disabled: bool = False
    clearance: str | None = None
    topology: dict[str, str] = {}
    notices: bool = True
    notice_rate: int | None = None
    presence_url: str | None = None
    form_url: str | None = None
    partner: "Partner | None" = None


class Partner(Struct, frozen=True, kw_only=True):
    """What the last whole handshake said of the other mesh."""

    oldest_wire: Version
    wire: Version
    mesh: Tag
    tenant: Tag
    identity_scheme: Tag
    proofs: Annotated[tuple[Tag, ...], Meta(max_length=MAX_NAMES)]


class Terms(Struct, frozen=True):
    """The answer to a handshake."""

    partner: Partner
    notice_secret: Annotated[str, Meta(pattern="^whsec_[A-Za-z0-9+/]{43}=$")]


class Saved(Struct, frozen=True):
    """A remote that is saved. With a `warning` its handshake failed, and nothing of that was recorded."""

    remote: Remote
    warning: str | None = None


class Notice(Struct, frozen=True):
    """The body of a post to a caller's notice address. It never has the run's result."""

    type: str
    timestamp: datetime
    data: Standing


class Withdrawn(Struct, frozen=True):
    """The run that the key had started, if any."""

    run: RunId | None


@operation("remotes", Scope.ADMIN, "GET /v1/remotes")
class ListRemotes(Request[list[Remote]], frozen=True):
    """List the tenant's remotes."""


@operation("save_remote", Scope.ADMIN, "POST /v1/remotes")
class SaveRemote(Request[Saved], frozen=True):
    """Add or change the remote `name`, do the handshake, and get it. What is left out stays.

    A new one needs `url`, `client_id` and `secret`, or raises `Invalid`. docs/remotes.md explains `timeout`,
    `default`, `disabled`, `clearance`, `topology`, `notices`, `notice_rate`, `presence_url` and `form_url`.
    """

    name: RemoteName
    url: Address | None = None
    client_id: Annotated[str, Meta(min_length=1, max_length=512)] | None = None
    secret: Annotated[RemoteName, Meta(description="The name of a secret in the cells' config.")] | None = (
        None
    )
    timeout: Annotated[float, Meta(ge=0.1, le=300, description="Seconds, of each call.")] | None = None
    default: bool | None = None
    disabled: bool | None = None
    clearance: Annotated[Tag, Meta(description="The highest level that may be sent there.")] | None = None
    topology: Annotated[dict[Tag, Tag], Meta(max_length=MAX_NAMES, description="Where it is.")] | None = None
    notices: bool | None = None
    notice_rate: Annotated[int, Meta(ge=1, le=1_000_000, description="In a second.")] | None = None
    presence_url: Address | None = None
    form_url: Address | None = None


@operation("remove_remote", Scope.ADMIN, "DELETE /v1/remotes/{name}")
class RemoveRemote(Request[None], frozen=True):
    """Remove the remote `name`. Raises `NotFound`, or `Conflict` while a workflow or a step needs it."""

    name: RemoteName


@operation("remote_workflows", Scope.ADMIN, "GET /v1/remotes/{name}/workflows")
class ListRemoteWorkflows(Request[list[Definition]], frozen=True):
    """List the workflows that the remote `name`, which may be `default`, would start, with their inputs.

    Raises `NotFound`, `Conflict` if it is disabled or refuses, or `Unavailable` if it does not answer.
    """

    name: RemoteName


@operation("handshake", Scope.DRIVE, "POST /v1/handshake")
class Handshake(Request[Terms], frozen=True, kw_only=True):
    """Agree on the wire version and announce your addresses, in place of any earlier ones."""

    oldest_wire: Version
    wire: Version
    notice_url: Address | None = None
    presence_url: Address | None = None
    form_url: Address | None = None


@operation("standing", Scope.READ, "GET /v1/runs/{run}/standing")
class GetStanding(OfRun[Standing], frozen=True, kw_only=True):
    """Get a run's status and chosen variables and, once it has ended, its result and seal."""

    after: Annotated[Sequence, Meta(description="The `sequence` of the variables that you have.")] = 0


@operation("withdraw", Scope.DRIVE, "POST /v1/withdrawals")
class Withdraw(Request[Withdrawn], frozen=True, kw_only=True):
    """Cancel the run that a key started. If it has started none, it never will."""

    workflow: Tag
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY)]


def mismatch(oldest: int, current: int) -> str | None:
    """Why a mesh that speaks these versions cannot work with this one, if it cannot."""
    if oldest <= current and oldest <= WIRE and current >= OLDEST_WIRE:
        return None
    return (
        f"wire versions {oldest} to {current} and {OLDEST_WIRE} to {WIRE} have none in common: "
        "upgrade the older mesh"
    )


def check_addresses(request: SaveRemote | Handshake, plain_hosts: Collection[str]) -> None:
    """A browser carries a code to the presence address, over a network that no config vouches for."""
    for field in ("url", "notice_url", "presence_url", "form_url"):
        if (url := getattr(request, field, None)) is not None:
            if field == "presence_url":
                browser_address(url, field)
            checked_address(url, field, plain_hosts)


def checked_address(url: str, field: str, plain_hosts: Collection[str]) -> str:
    """https, or else loopback or a host that the cell's own config file names. Raises `Invalid`."""
    from yarl import URL  # The parser of the library that will connect. Few commands need it.

    try:
        address = URL(url)
        host = address.host
    except ValueError:
        address, host = URL(), None
    if address.scheme not in ("http", "https") or not host or any(mark in url for mark in "@?# "):
        raise Invalid(f"{field} must be like https://HOST:PORT/PATH, with no password or query", field)
    if address.scheme == "http" and not (is_loopback(host) or host in map(str.lower, plain_hosts)):
        raise Invalid(
            f"{field} must be https: {host} is neither loopback nor in `remotes.plain_hosts` of the config",
            field,
        )
    return str(address)
