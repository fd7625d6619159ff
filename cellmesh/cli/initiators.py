"""`--as`: the person for whom a command starts a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, TypedDict

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.requests import MAX_TAG

NOBODY = "nobody"


def _checked(name: str | None) -> str | None:
    if name is not None and not (0 < len(name) <= MAX_TAG and name.isprintable()):
        raise Invalid(f"--as must be a name of 1 to {MAX_TAG} printable characters, or `{NOBODY}`")
    return name


As = Annotated[
    str | None,
    typer.Option(
        "--as",
        metavar=f"NAME|{NOBODY}",
        callback=_checked,
        help="Who starts it, and so cannot vote under `two_person`. Such a document needs it.",
    ),
]


class Initiator(TypedDict):
    initiator: str | None
    anonymous: bool


@contextmanager
def stated(name: str | None) -> Iterator[Initiator]:
    """Gives the client's arguments for the option, and words a refusal in the option's terms."""
    try:
        yield Initiator(initiator=None if name == NOBODY else name, anonymous=name == NOBODY)
    except Invalid as error:
        if error.field != "anonymous":
            raise
        raise Invalid(
            "the document has a `two_person` approval, on which whoever starts the run cannot vote: "
            f"say who that is with --as NAME, or give --as {NOBODY} if no person is behind it"
        ) from None
