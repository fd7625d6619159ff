"""The options that choose runs. Each field of `Filters` is an option of every command that takes them."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated, Any

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cli.options import pairs
from cellmesh.coordinator.core.origin import Status
from cellmesh.dsl.durations import parse_duration
from cellmesh.dsl.faults import quoted

PANEL = "Which runs"


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=PANEL)


@dataclass(frozen=True)
class Filters:
    status: Annotated[Status | None, typer.Option(help="With this status.", rich_help_panel=PANEL)] = None
    live: Annotated[bool, typer.Option("--live", help="That have not ended.", rich_help_panel=PANEL)] = False
    workflow: Annotated[str | None, _option("NAME", "Of this workflow.")] = None
    label: Annotated[str | None, _option("TEXT", "With this label.")] = None
    search: Annotated[str | None, _option("TEXT", "With this in their label, in either case.")] = None
    correlation: Annotated[str | None, _option("TEXT", "With this correlation key.")] = None
    key: Annotated[str | None, _option("TEXT", "That were started with this key.")] = None
    attribute: Annotated[list[str] | None, _option("NAME=VALUE", "With this attribute. Repeatable.")] = None
    since: Annotated[
        str | None, _option("TIME", "Started then or later: 2026-03-01, or 2h for that long ago.")
    ] = None
    until: Annotated[str | None, _option("TIME", "Started before then.")] = None

    def where(self) -> dict[str, Any]:
        """As the client takes them."""
        given = asdict(self) | {
            "live": self.live or None,
            "attribute": None,
            "attributes": pairs(self.attribute, "--attribute"),
            "since": None if self.since is None else moment(self.since, "--since"),
            "until": None if self.until is None else moment(self.until, "--until"),
        }
        return {name: value for name, value in given.items() if value is not None}


def moment(text: str, option: str, zone: tzinfo | None = None) -> datetime:
    """A time with no offset is in `zone`, or else in this machine's."""
    with suppress(ValueError):
        return datetime.now(UTC) - timedelta(milliseconds=parse_duration(text))
    with suppress(ValueError, OverflowError):
        given = datetime.fromisoformat(text)
        return given.replace(tzinfo=given.tzinfo or zone).astimezone(UTC)
    raise Invalid(
        f"{option} takes a time such as 2026-03-01 or 2026-03-01T09:30Z, or how long ago, such as 2h or 7d: "
        f"not {quoted(text)}"
    )
