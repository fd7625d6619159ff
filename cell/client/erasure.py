"""Erasing one customer."""

from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import Request, operation
from cellmesh.cell.client.requests import Tag, Tags
from cellmesh.cell.client.views import Scope


class Erased(Struct, frozen=True, kw_only=True):
    """What an erasure did, or with `dry_run` would do, and what it had to leave."""

    complete: bool
    """All that the key or label leads to is erased. No other run is searched.

    False if `live` or `left` has anything. Repeat the erasure once that is mended.
    """
    dry_run: bool
    runs: list[str]
    """The customer's ended runs."""
    copies: list[str]
    """Other runs, such as a batch that started one of those. They lose its item, and copies of that."""
    messages: int
    live: list[str]
    """Runs that have the customer's data and have not ended."""
    left: list[str]
    """What could not be seen or erased, each with its cause."""
    notes: list[str]
    """Where else to look: other meshes, inboxes, the store's own files, and the runs not searched."""


@operation("erase", Scope.ADMIN, "POST /v1/erasures", lingers=True)
class Erase(Request[Erased], frozen=True, kw_only=True):
    """Erase for good the ended runs that have a `correlation` key or a `label`, and check `complete` after.

    Their children, reruns, logs, files, labels, start keys and messages go too, as does every message in
    `inboxes`. With `dry_run` it only says what would go. It is safe to repeat. Raises `Invalid`.
    """

    correlation: Tag | None = None
    label: Tag | None = None
    inboxes: Annotated[Tags, Meta(description="Agents whose inboxes are the customer's alone.")] = ()
    dry_run: bool = False
