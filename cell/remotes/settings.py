"""The `remotes:` section of a cell's config. Nothing here can be set through the API."""

from typing import Annotated

from msgspec import Meta, field

from cellmesh.executors.effects.config import Positive, Seconds, Section


class RemoteSettings(Section, frozen=True, kw_only=True):
    secrets: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a name under the config's `secrets`, the tenants whose remotes may use it.

    A tenant's admin chooses where a remote's secret is sent, so no other secret is within their reach.
    """
    url: str | None = None
    """Where other meshes reach this one. Default: the address that a cell advertises."""
    plain_hosts: tuple[str, ...] = ()
    """Hosts besides loopback that may be called over http."""
    ca: str | None = None
    """A PEM file of the authority that signed other meshes' certificates. Default: the system's."""
    poll_seconds: Seconds = 2
    silences: Positive = 30
    """Unanswered calls in a row that make an incident."""
    notice_seconds: Seconds = 1
    """The wait before a notice is sent again. It doubles."""
    notice_tries: Annotated[int, Meta(ge=1, le=20)] = 10
    notice_rate: Positive = 200
    """Notices that this cell takes in a second from a remote that has no rate of its own,"""
    total_notice_rate: Positive = 2_000
    """and from everyone together."""
