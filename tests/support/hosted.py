"""Calling a skill as its host does, with no cell."""

from contextvars import copy_context

from cellmesh.executors.functions.loading import load


def skill_of(function):
    [skill] = load([function]).values()
    return skill


def call(function, /, **arguments):
    """The result as JSON, or the `Failure`."""
    return copy_context().run(skill_of(function).call, arguments, None)
