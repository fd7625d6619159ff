"""Expressions: the JSON-valued part of the Common Expression Language, with a bounded cost."""

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.expression import Expression, evaluate
from cellmesh.dsl.expr.references import Read, UnknownFunction
from cellmesh.dsl.expr.template import Template
from cellmesh.dsl.expr.time import Timestamp

__all__ = ["Expression", "ExpressionError", "Read", "Template", "Timestamp", "UnknownFunction", "evaluate"]
