"""The commands. A module here needs only an `app`:

    app = typer.Typer()

    @command(app, Panel.RUNS)
    async def cancel(run: RunId, target: Target, as_json: AsJson = False) -> None:
        async with target.client() as mesh:
            ...

A group is added with `app.add_typer(group, name="admin", rich_help_panel=Panel.MESH)`.
"""

import asyncio
import dataclasses
import inspect
import sys
from collections.abc import Callable, Coroutine
from enum import StrEnum
from functools import wraps
from typing import Any, TypeVar

import typer

from cellmesh.cli import errors

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Panel(StrEnum):
    """The parts of `cellmesh --help`, in order."""

    RUNS = "Run workflows"
    DOCUMENTS = "Write documents"
    ANSWERS = "Answer a waiting run"
    AUDIT = "Audit"
    MESH = "Operate a mesh"


def command(app: typer.Typer, panel: Panel | None = None, name: str | None = None) -> Callable[[F], F]:
    """Add a function, sync or async, as a command.

    A parameter whose type is a dataclass, such as `Place` or `Target`, stands for its fields as options.
    """

    def add(function: F) -> F:
        groups: dict[str, Any] = {}
        flat: list[inspect.Parameter] = []
        for parameter in inspect.signature(function).parameters.values():
            if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
                groups[parameter.name] = parameter.annotation
            else:
                flat.append(parameter)
        flat += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

        @wraps(function)
        def call(**given: Any) -> None:
            for key, group in groups.items():
                given[key] = group(
                    **{field.name: given.pop(field.name) for field in dataclasses.fields(group)}
                )
            with errors.closed_pipe():
                result = function(**given)
                if inspect.iscoroutine(result):
                    run_loop(result)
                sys.stdout.flush()

        call.__annotations__ = {each.name: each.annotation for each in flat}
        call.__dict__["__signature__"] = inspect.Signature(
            [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
        )
        app.command(name or function.__name__.strip("_").replace("_", "-"), rich_help_panel=panel)(call)
        return function

    return add


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(work)
    import uvloop

    return uvloop.run(work)
