"""The `form` of a step that waits for a person."""

from cellmesh.dsl.misfits import Misfit
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Declined


class Unfit(Declined):
    """Answers that the form does not accept."""

    def __init__(self, message: str, misfits: tuple[Misfit, ...]) -> None:
        super().__init__(message)
        self.misfits = misfits


def filled_in(form: Schema, answers: Json) -> Json:
    """The answers with the form's defaults. Raises `Declined` unless they fit it."""
    try:
        answers = form.with_defaults(answers)
    except ValueError as error:
        raise Declined(f"the answers cannot be used: {error}") from None
    if faults := form.faults(answers):
        raise Unfit(f"the answers do not fit the form: {'; '.join(faults)}", form.misfits(answers))
    return answers
