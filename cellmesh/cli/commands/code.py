"""The digests of skills, from a checkout."""

from typing import Annotated

import msgspec
import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson

app = typer.Typer()


@command(app, Panel.AUDIT)
def code(
    skills: Annotated[list[str], typer.Argument(metavar="FILE.py|MODULE...", help="As for --skills.")],
    as_json: AsJson = False,
) -> None:
    """Import skills, and print the digest that a cell would record for each, with its files."""
    from cellmesh.cell.worker.calls import loading
    from cellmesh.executors.functions.loading import load
    from cellmesh.executors.functions.pinning import track_imports

    output.reserve_stdout()
    track_imports()
    loading.set()
    found = load(skills)
    if as_json:
        output.emit(
            [
                {"skill": name, **msgspec.to_builtins(each.description.code), "files": each.files}
                for name, each in found.items()
            ]
        )
    else:
        rows = [
            (name, each.description.code.digest, each.description.code.version, " ".join(each.files))
            for name, each in found.items()
        ]
        output.table(("skill", "digest", "version", "files"), rows)
