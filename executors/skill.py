"""`skill`: call a Python function that a cell has registered."""

from typing import Annotated, ClassVar, TypeAlias

from msgspec import Meta

from cellmesh.dsl.code import CodeName
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import OneOrMany
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Effect, EffectKind, Executor, Names

RequiredCode: TypeAlias = Annotated[
    tuple[CodeName, ...],
    OneOrMany(),
    Meta(min_length=1, description="Digests, versions or releases. A skill must be one of them."),
]

_SKILL = EffectKind.SKILL


class Skill(Executor, frozen=True, kw_only=True):
    """Call a Python function with `input` as its keyword arguments."""

    takes_input: ClassVar[bool] = True
    heartbeats: ClassVar[bool] = True
    inline: ClassVar[bool] = True

    skill: Annotated[str, Meta(min_length=1, max_length=255, description="The name it is registered under.")]
    code: RequiredCode = ()

    def required_code(self) -> tuple[str, ...]:
        return self.code

    def arguments(self, given: Json, names: Names) -> Json:
        if given is None:
            return {}
        if not isinstance(given, dict):
            raise ExpressionError("the input of a skill must be a map of argument names to values")
        return given

    def effect(self) -> Effect:
        return Effect(_SKILL, self.skill)
