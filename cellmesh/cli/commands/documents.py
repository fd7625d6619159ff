"""Checking and drawing documents."""

from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cli import output, roles, workflows
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place, Source, json_value
from cellmesh.cli.remote_children import RemoteChildren
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.dsl.expr import ExpressionError, evaluate
from cellmesh.dsl.faults import DocumentError, Fault, described
from cellmesh.executors.registry import NODE_TYPES

app = typer.Typer()


@command(app, Panel.DOCUMENTS)
async def validate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="YAML or JSON documents.")],
    target: Target,
    published: Annotated[
        bool, typer.Option("--published", help="Check as for `publish`, which allows `declassify`.")
    ] = False,
    offline: Annotated[
        bool,
        typer.Option("--offline", help="Check no role, and ask no remote what it would start."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Report every fault and doubtful shape of each document, with its line and a suggestion."""
    faults: list[Fault] = []
    warnings: list[Fault] = []
    remote_children = RemoteChildren(target)
    for file in files:
        try:
            workflow = await workflows.read(target, file, target.tenant or DEFAULT_TENANT)
            workflows.needs(target, file, workflow, published=published)
            wrong, found = ([], []) if offline else await remote_children.check(file, workflow)
            if wrong:
                raise DocumentError(wrong)
            found += [] if offline else await roles.warnings(target, file, workflow)
        except DocumentError as error:
            faults += error.faults
            output.note(*map(str, error.faults))
        else:
            found += workflows.warnings(workflow)
            warnings += found
            output.warn(*found)
            if not as_json:
                output.say(
                    f"{file}: valid ({workflow.name}, {output.count(len(workflow.by_address), 'node')})"
                )
    if as_json:
        output.emit({"valid": not faults, "faults": faults, **({"warnings": warnings} if warnings else {})})
    if faults:
        raise typer.Exit(Exit.WRONG)


@command(app, Panel.DOCUMENTS)
async def graph(file: Source, place: Place, as_json: AsJson = False) -> None:
    """Draw a document as a Mermaid flowchart."""
    from cellmesh.dsl.mermaid import mermaid

    text = mermaid(await workflows.read(place, workflows.source(file)))
    output.answer(as_json, {"mermaid": text}, *text.splitlines())


@command(app, Panel.DOCUMENTS)
async def digest(file: Source, place: Place, as_json: AsJson = False) -> None:
    """Print the digest of a document and of each that it includes, as a control lists approved ones."""
    family = (await workflows.read(place, workflows.source(file))).family().values()
    found = [{"digest": each.digest.hex(), "workflow": each.name} for each in family]
    output.answer(as_json, found, *(f"{each['digest']}  {each['workflow']}" for each in found))


@command(app, Panel.DOCUMENTS)
def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of documents, for editors."""
    from cellmesh.dsl.editor_schema import document_schema

    output.value(document_schema(NODE_TYPES), as_json)


@command(app, Panel.DOCUMENTS)
def eval_(
    expression: Annotated[
        str, typer.Argument(metavar="EXPR", help="Put `--` before one that begins with a minus sign.")
    ],
    context: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE", help="A map of the names that it may read.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate an expression, and print its value as JSON."""
    names = json_value(context, "--context")
    if names is not None and not isinstance(names, dict):
        raise Invalid(f"--context must be a map of names to values, not {described(names)}")
    try:
        output.value(evaluate(expression, names), as_json)
    except ExpressionError as error:
        if error.offset is None:
            raise
        raise ExpressionError(f"at character {error.offset + 1}: {error}") from None
