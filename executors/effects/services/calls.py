"""What the services share: a call, the reading of its arguments, and a tenant's own corner."""

import hashlib
import re
from typing import TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from cellmesh.dsl.values import Json
from cellmesh.executors.ports import Context, Rejected

DEFAULT = "default"
"""The database or bucket of a node that names none. A config may declare it, in place of the built-in one."""


class Arguments(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Content(Arguments, frozen=True, kw_only=True):
    text: str | UnsetType = UNSET
    value: Json = UNSET
    base64: bytes | UnsetType = UNSET

    def __post_init__(self) -> None:
        if sum(part is not UNSET for part in (self.text, self.value, self.base64)) != 1:
            raise ValueError("give exactly one of `text`, `value` and `base64`")

    def data(self) -> bytes:
        if self.text is not UNSET:
            return self.text.encode()
        return canonical(self.value) if self.base64 is UNSET else self.base64


_A = TypeVar("_A", bound=Arguments)


class Call(Struct, frozen=True):
    service: str
    op: str
    target: str
    """The database, bucket or webhook that the node names, or empty."""
    arguments: Json
    context: Context

    def read(self, shape: type[_A]) -> _A:
        try:
            return msgspec.convert(self.arguments, shape)
        except msgspec.ValidationError as error:
            keys = ", ".join(shape.__struct_encode_fields__)
            raise Rejected(
                f"the `input` of {self.service} {self.op} is wrong: {error}. It takes {keys}"
            ) from None


def canonical(value: Json) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def tenant_folder(tenant: str) -> str:
    """One path segment that no other tenant has, even where file names ignore case."""
    if re.fullmatch(r"[a-z0-9_-]{1,64}", tenant):
        return tenant
    return f"sha256.{hashlib.sha256(tenant.encode()).hexdigest()}"
