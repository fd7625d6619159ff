"""How the client contract says no. Nothing was written in any of these cases."""


class ClientError(Exception):
    """The message names the thing, the cause and the next step."""


class Invalid(ClientError):
    """An argument is wrong."""


class NotFound(ClientError):
    pass


class Conflict(ClientError):
    """The call contradicts an earlier one."""
