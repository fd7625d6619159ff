"""How the client contract says no. Nothing was written in any of these cases."""

from typing import ClassVar

from msgspec import Struct

from cellmesh.dsl.misfits import Misfit

PROBLEM_TYPE = "urn:cellmesh:problem:"


class Problem(Struct, frozen=True, omit_defaults=True):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    detail: str
    field: str | None = None
    misfits: tuple[Misfit, ...] = ()


class ClientError(Exception):
    """A call was refused, and nothing was written. `field` names the argument at fault, if one is.

    A subclass with a `code` of its own crosses HTTP as itself.
    """

    status: ClassVar[int] = 400
    code: ClassVar[str] = "bad_request"
    by_code: ClassVar[dict[str, type["ClientError"]]] = {}

    def __init_subclass__(cls) -> None:
        cls.by_code.setdefault(cls.code, cls)

    def __init__(self, message: str, field: str | None = None, misfits: tuple[Misfit, ...] = ()) -> None:
        super().__init__(message)
        self.field = field
        """The argument at fault, where there is one."""
        self.misfits = misfits
        """Of an input or answers that miss their schema: each fault's `path`, and a `message` for a form."""


class Invalid(ClientError):
    """An argument is wrong."""

    code = "invalid"


class Unauthenticated(ClientError):
    """The credentials or the token are missing or no longer good."""

    status, code = 401, "unauthenticated"


class BadToken(Unauthenticated):
    """A token was given, and a new one may help."""


class Forbidden(ClientError):
    """The caller may not do this."""

    status, code = 403, "forbidden"


class MissingScope(Forbidden):
    def __init__(self, message: str, scope: str) -> None:
        super().__init__(message)
        self.scope = scope


class Unproven(Forbidden):
    """The proof of a person is missing, not granted to this caller, or bad."""

    code = "identity_proof_refused"


class ProofExpired(Unproven):
    """A presence key was withdrawn or has run out. The person must consent again."""

    code = "identity_proof_expired"


class NotFound(ClientError):
    """There is no such run, step, workflow or name, or it is not the caller's to see."""

    status, code = 404, "not_found"


class Conflict(ClientError):
    """The call contradicts an earlier one, or the state of the run."""

    status, code = 409, "conflict"


class TooLarge(Invalid):
    status, code = 413, "too_large"


class Misplaced(ClientError):
    """This cell's certificate does not allow it to serve the run's payloads. Another cell's may."""

    status, code = 421, "misplaced"


class Overloaded(ClientError):
    """Too many calls, runs or messages. The same call may succeed in a moment."""

    status, code = 429, "overloaded"
