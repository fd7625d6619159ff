"""The keys of a document that belong to no one node type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Concurrency, Duration, Placement, Settings
from cellmesh.dsl.schemas import Schema

VERSION = 1
MAX_ID = 255
NOT_INLINE = ("set", "end", "compensate")


@dataclass(frozen=True)
class NodeTypes:
    types: Mapping[str, type[Settings]]
    retired: Mapping[str, str] = field(default_factory=dict)
    """A name that is refused, and what to use instead."""


class Metadata(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_ID)]
    description: str = ""
    inputs: Annotated[Schema | None, Meta(description="JSON Schema of the run's input.")] = None
    output: Annotated[Template | None, Meta(description="The run's output.")] = None
    placement: Annotated[Placement, Meta(description="Binds every node, and the coordinator.")] = Placement()
    timeout: Annotated[Duration | None, Meta(gt=0, description="For the whole run.")] = None
    concurrency: Annotated[Concurrency | None, Meta(description="Further runs wait their turn.")] = None


class EdgeKeys(Struct, frozen=True):
    source: str = msgspec.field(name="from")
    target: str = msgspec.field(name="to")
    case: Annotated[
        str | bool | int | float | UnsetType | None, Meta(description="The outcome that takes this edge.")
    ] = UNSET
    when: Annotated[Expression | None, Meta(description="Must be true as well.")] = None
