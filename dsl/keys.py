"""The keys of a document that belong to no one node type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import (
    Concurrency,
    Duration,
    End,
    Node,
    OnCrash,
    OnFailure,
    Placement,
    Remind,
    Retry,
    Settings,
)
from cellmesh.dsl.schemas import Schema

VERSION = 1
MAX_ID = 255
NOT_INLINE = ("set", "end", "compensate")


@dataclass(frozen=True)
class NodeTypes:
    types: Mapping[str, type[Settings]]
    retired: Mapping[str, str] = field(default_factory=dict)
    """A name that is refused, and what to use instead."""


@dataclass(frozen=True)
class AfterNode:
    """`Annotated` on what is evaluated once its node has ended, and so sees that node and `output`."""


class Metadata(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_ID)]
    description: str = ""
    inputs: Annotated[Schema | None, Meta(description="JSON Schema of the run's input.")] = None
    output: Annotated[Template | None, Meta(description="The run's output.")] = None
    placement: Annotated[Placement, Meta(description="Binds every node, and the coordinator.")] = Placement()
    timeout: Annotated[Duration | None, Meta(gt=0, description="For the whole run.")] = None
    concurrency: Annotated[Concurrency | None, Meta(description="Further runs wait their turn.")] = None


class NodeKeys(Struct, frozen=True):
    description: str = ""
    input: Annotated[Template | None, Meta(description="The node's arguments.")] = None
    retry: Retry = Retry()
    timeout: Annotated[Duration | None, Meta(gt=0, description="For each attempt.")] = None
    delay: Annotated[Duration | None, Meta(description="A durable pause before the node starts.")] = None
    end: Annotated[End | None, Meta(description="End the run this way when the node finishes.")] = None
    remind: Remind | None = None
    placement: Annotated[Placement, Meta(description="Adds to the document's placement.")] = Placement()
    declassify: Annotated[str | None, Meta(description="The clearance that the output needs.")] = None
    set: Annotated[dict[str, Template], AfterNode(), Meta(description="Run variables to write.")] = {}
    on_crash: OnCrash = OnCrash.RERUN
    on_failure: OnFailure = OnFailure.FAIL
    compensate: Annotated[Node | None, AfterNode(), Meta(description="Undoes this node.")] = None


class EdgeKeys(Struct, frozen=True):
    source: str = msgspec.field(name="from")
    target: str = msgspec.field(name="to")
    case: Annotated[
        str | bool | int | float | UnsetType | None, Meta(description="The outcome that takes this edge.")
    ] = UNSET
    when: Annotated[Expression | None, Meta(description="Must be true as well.")] = None
