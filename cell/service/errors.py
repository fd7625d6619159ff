"""The errors of the client contract, which `cellmesh.cell.wire.errors` defines."""

from cellmesh.cell.wire.errors import ClientError, Conflict, Invalid, NotFound

__all__ = ["ClientError", "Conflict", "Invalid", "NotFound"]
