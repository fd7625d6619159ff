"""The options by which an auditor says whose word on time and history they take."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.journal.encoding import Malformed

if TYPE_CHECKING:
    from cellmesh.journal.attesters import Attesters

PANEL = "Outside proof"


@dataclass(frozen=True)
class Trusted:
    witness: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY|FILE", help="A witness that must have cosigned. Repeatable.", rich_help_panel=PANEL
        ),
    ] = None
    timestamp_root: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A timestamp authority's root certificate. Repeatable.",
            rich_help_panel=PANEL,
        ),
    ] = None

    def attesters(self) -> "Attesters | None":
        if not (self.witness or self.timestamp_root):
            return None
        from cellmesh.journal.attesters import Attesters

        try:
            return Attesters(
                witnesses=[key for each in self.witness or () for key in _keys(each)],
                authorities=[each.read_bytes() for each in self.timestamp_root or ()],
            )
        except Malformed as error:
            raise Invalid(str(error)) from None


def _keys(given: str) -> list[str]:
    if given.count("+") >= 2 and not Path(given).is_file():
        return [given]
    lines = map(str.strip, Path(given).read_text("utf-8-sig", errors="replace").splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise Invalid(f"{given} holds no witness's key")
    return keys
