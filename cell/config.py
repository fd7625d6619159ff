"""A cell's configuration: the keys of its config file, which flags override."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from cellmesh.dsl.data import read_struct
from cellmesh.executors.effects.config import EffectsConfig

MAX_SLOTS = 100_000


class ConfigError(Exception):
    """A setting that cannot be used."""


class Config(EffectsConfig, frozen=True, kw_only=True):
    name: str | None = None
    store: str | None = None
    """Default: CELLMESH_STORE, else the SQLite file in the home."""
    blobs: str | None = None
    """Default: CELLMESH_BLOBS, else a folder in the home."""
    skills: tuple[str, ...] = ()
    topology: dict[str, str] | None = None
    clearance: str | None = None
    gpu: bool = False
    model: tuple[str, ...] = ()
    """Models that this cell serves itself, which steps that name them prefer."""
    data: tuple[str, ...] = ()
    cost: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 64
    lease_ttl: Annotated[float, Meta(ge=1, le=3600)] = 5.0


def configure(file: str | os.PathLike[str] | None = None, **overrides: Any) -> Config:
    """Overrides that are None are not given. Raises `DocumentError` or `ConfigError`."""
    base = Config() if file is None else read_struct(file, Config)
    given = {key: value for key, value in overrides.items() if value is not None}
    try:
        return msgspec.convert(msgspec.to_builtins(base) | given, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting is wrong: {error}") from None
