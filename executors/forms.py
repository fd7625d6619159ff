"""The `form` of a step that waits for a person."""

from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Declined


def filled_in(form: Schema, answers: Json) -> Json:
    """The answers with the form's defaults. Raises `Declined` unless they fit it."""
    try:
        answers = form.with_defaults(answers)
    except ValueError as error:
        raise Declined(f"the answers cannot be used: {error}") from None
    if faults := form.faults(answers):
        raise Declined(f"the answers do not fit the form: {'; '.join(faults)}")
    return answers
