"""The keys of a document that belong to no one node type."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Budget, Concurrency, Duration, OnFailure, Placement, Retry, Settings, Time
from cellmesh.dsl.schemas import Schema

VERSION = 1
MAX_ID = 255
MAX_ATTRIBUTES = 20
"""The indexes of all of them may change in one commit of the store."""
NOT_INLINE = ("set", "end", "compensate")


class NodeTypes(Struct, frozen=True):
    types: Mapping[str, type[Settings]]
    final: Callable[..., Settings]
    """Makes the settings of `metadata.finally` from its `body`."""
    retired: Mapping[str, str] = field(default_factory=dict)
    """A name that is refused, and what to use instead."""


class Defaults(Struct, frozen=True):
    retry: Retry = Retry()
    timeout: Annotated[Time | None, Meta(gt=0, description="For each attempt.")] = None
    on_failure: OnFailure = OnFailure.FAIL


class FinallyKeys(Struct, frozen=True):
    """Beside its `nodes` and `edges`."""

    timeout: Annotated[Duration, Meta(gt=0, description="For all of it.")] = Duration(600_000)


class Metadata(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_ID)]
    description: str = ""
    inputs: Annotated[Schema | None, Meta(description="JSON Schema of the run's input.")] = None
    output: Annotated[Template | None, Meta(description="The run's output.")] = None
    placement: Annotated[Placement, Meta(description="Binds every node, and the coordinator.")] = Placement()
    timeout: Annotated[Time | None, Meta(gt=0, description="For the whole run.")] = None
    budget: Annotated[Budget, Meta(description="For all the models that the run asks.")] = Budget()
    concurrency: Annotated[Concurrency | None, Meta(description="Further runs wait their turn.")] = None
    defaults: Annotated[Defaults, Meta(description="For every skill, tool, agent and service call.")] = (
        Defaults()
    )
    attributes: Annotated[
        dict[str, str],
        Meta(max_length=MAX_ATTRIBUTES, description="Values by which runs are found."),
    ] = {}
    mcp: Annotated[bool, Meta(description="Once it is published, cells serve it as an MCP tool.")] = False
    final: Annotated[Any, Meta(description="Runs once at every ending.")] = msgspec.field(
        default=None, name="finally"
    )

    def mcp_faults(self) -> Iterator[tuple[str, str]]:
        if not self.mcp:
            return
        if not re.fullmatch(r"(?!cellmesh_)[A-Za-z0-9_-]{1,64}", self.name):
            rule = "up to 64 ASCII letters, digits, `_` and `-`, and does not begin with `cellmesh_`"
            yield "name", f"the name of an MCP tool is {rule}"
        schema = {} if self.inputs is None else self.inputs.source
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            yield "inputs", "an MCP tool takes an object: give `inputs` the type `object`"


class EdgeKeys(Struct, frozen=True):
    source: str = msgspec.field(name="from")
    target: str = msgspec.field(name="to")
    case: Annotated[
        str | bool | int | float | UnsetType | None, Meta(description="The outcome that takes this edge.")
    ] = UNSET
    when: Annotated[Expression | None, Meta(description="Must be true as well.")] = None
