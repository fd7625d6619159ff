"""`tool`: one governed call to a tool that a cell's config declares."""

import re
from collections.abc import Iterator
from typing import ClassVar

from cellmesh.dsl.model import Outcomes
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import REFUSED, Effect, EffectKind, Executor, Names

DESCRIBE = "describe"
"""The `op` that asks for a tool's description and schema instead of calling it."""

EFFECT_KEY = "cellmesh/effect-key"
"""In the `_meta` of an MCP call."""

DECLARED_NAME = re.compile(r"[\w-]{1,64}")
"""What a config may call a server, a database, a bucket or a webhook. A dot would make names ambiguous."""
_TOOL_NAME = re.compile(rf"{DECLARED_NAME.pattern}\.[\w./-]{{1,128}}")


def name_faults(key: str, name: str) -> Iterator[tuple[str, str]]:
    if not _TOOL_NAME.fullmatch(name):
        yield key, f"{name!r} is not a tool's name: write SERVER.NAME, with a server from the cell's config"


class Tool(Executor, frozen=True, kw_only=True):
    takes_input: ClassVar[bool] = True
    inline: ClassVar[bool] = True

    tool: str

    def faults(self) -> Iterator[tuple[str, str]]:
        return name_faults("tool", self.tool)

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(REFUSED,))

    def arguments(self, given: Json, names: Names) -> Json:
        return {} if given is None else given

    def effect(self) -> Effect:
        return Effect(EffectKind.TOOL, self.tool)
