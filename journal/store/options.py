"""How to reach a store, apart from its address."""

import os
from contextlib import suppress
from ipaddress import ip_address
from typing import Self

from msgspec import Struct

from cellmesh.journal.store.contract import StoreError

_SWITCH = {"": None, "on": True, "true": True, "1": True, "off": False, "false": False, "0": False}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


class StoreOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For etcd. SQLite needs none of them."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    """Paths of PEM files: the authority that signed the servers' certificates, and the client's own pair."""
    user: str | None = None
    password: str | None = None
    allow_http: bool = False
    """The password may go beyond loopback without TLS."""
    compact: bool | None = None
    """By default it does, unless other programs have keys there and etcd has room."""
    history_seconds: float = 60
    """Compaction keeps this much history. It acts on the whole etcd, not only on the namespace."""
    quota: int | None = None
    """In bytes, for an etcd that does not tell its own."""

    @classmethod
    def from_environment(cls) -> Self:
        def read(name: str) -> str | None:
            return os.environ.get(f"CELLMESH_STORE_{name}") or None

        if not (quota := read("QUOTA") or "0").isdecimal():
            raise StoreError("CELLMESH_STORE_QUOTA is a number of bytes: copy etcd's --quota-backend-bytes")
        if (compact := (read("COMPACT") or "").lower()) not in _SWITCH:
            raise StoreError("CELLMESH_STORE_COMPACT is neither on nor off: give one of those, or unset it")
        return cls(
            ca=read("CA"),
            cert=read("CERT"),
            key=read("KEY"),
            user=read("USER"),
            password=read("PASSWORD"),
            allow_http=os.environ.get("CELLMESH_ALLOW_HTTP") == "1",
            compact=_SWITCH[compact],
            quota=int(quota) or None,
        )

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__ if name != "password")
        return f"StoreOptions({', '.join(shown)})"
