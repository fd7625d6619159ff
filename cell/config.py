"""A cell's configuration: the keys of its config file, which flags override."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from cellmesh.cell.api.settings import ApiSettings
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.coordinator.ledger.settings import LedgerSettings
from cellmesh.dsl.code import CodeName
from cellmesh.dsl.data import read_struct
from cellmesh.executors.effects.config import EffectsConfig, Section
from cellmesh.journal.store.addresses import lacks_scheme

MAX_SLOTS = 100_000
MAX_WORKERS = 256


class ConfigError(Exception):
    """A setting that cannot be used."""


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class Tls(Section, frozen=True, kw_only=True):
    """Paths of PEM files."""

    cert: str | None = None
    key: str | None = None
    ca: str | None = None
    """The authority that signed the certificates of peers. Default: the system's."""

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("`cert` and `key` go together")


class Config(EffectsConfig, frozen=True, kw_only=True):
    name: str | None = None
    store: str | None = None
    """Default: CELLMESH_STORE, else the SQLite file in the home."""
    blobs: str | None = None
    """Default: CELLMESH_BLOBS, else with SQLite a folder in the home, and with etcd none."""
    skills: tuple[str, ...] = ()
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 1
    """How many worker processes share the steps of those skills."""
    release: CodeName | None = None
    """A name for the code of its skills, which their steps record."""
    topology: dict[str, str] | None = None
    clearance: str | None = None
    gpu: bool = False
    model: tuple[str, ...] = ()
    """Models that this cell serves itself, which steps that name them prefer."""
    data: tuple[str, ...] = ()
    cost: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 64
    lease_ttl: Annotated[float, Meta(ge=1, le=3600)] = 5.0
    listen: str = "127.0.0.1:7400"
    advertise: str | None = None
    """The URL at which peers reach this cell. Default: made from `listen`."""
    tls: Tls = msgspec.field(default_factory=Tls)
    encrypted_elsewhere: bool = False
    """A service mesh, a tunnel or a proxy encrypts the traffic, so plain HTTP may leave loopback."""
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25.0
    """How long a cell that was told to stop waits for its steps."""
    log_format: LogFormat = LogFormat.TEXT
    metrics_token: Annotated[str, Meta(min_length=1)] | None = None
    """The bearer token that `/metrics` asks for. It may be `${{ secrets.NAME }}`."""
    retention: dict[str, Any] | None = None
    """Refused with the next step. To ignore it would shorten a window that someone relies on."""
    ledger: LedgerSettings = msgspec.field(default_factory=LedgerSettings)
    remotes: RemoteSettings = msgspec.field(default_factory=RemoteSettings)
    api: ApiSettings = msgspec.field(default_factory=ApiSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.release is not None and not self.release.isprintable():
            raise ValueError("`release` must be one line of printable text")
        if self.retention is not None:
            raise ValueError(
                "`retention` is a policy of the mesh, not a setting of a cell: give these windows to "
                "`cellmesh retention set` in the home that has root.key, and remove them here"
            )


def configure(file: str | os.PathLike[str] | None = None, **overrides: Any) -> Config:
    """Overrides that are None are not given. Raises `DocumentError` or `ConfigError`."""
    base = msgspec.to_builtins(Config() if file is None else read_struct(file, Config))
    if file is not None:
        _anchor(base, Path(file).absolute().parent)
    given = {key: value for key, value in overrides.items() if value is not None}
    try:
        return msgspec.convert(base | given, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting is wrong: {error}") from None


def _anchor(settings: dict[str, Any], folder: Path) -> None:
    """Make the paths in a file's settings relative to the folder that it is in."""

    def anchored(path: str) -> str:
        return str(folder / os.path.expanduser(path))

    services = settings["services"]
    places = [(settings["tls"], key) for key in ("cert", "key", "ca")]
    places += [(settings["remotes"], "ca"), (services, "folder")]
    places += [(provider, "ca") for provider in settings["api"]["sign_in"]["providers"].values()]
    places += [(secret, "file") for secret in settings["secrets"].values()]
    places += [(database, "sqlite") for database in services["databases"].values()]
    places += [(bucket, "folder") for bucket in services["buckets"].values()]
    for section, key in places:
        if section.get(key):
            section[key] = anchored(section[key])
    for key in ("store", "blobs"):
        if settings[key] and "://" not in settings[key]:
            path = anchored(settings[key].removeprefix("sqlite:"))
            if key == "blobs" or os.path.exists(path) or not lacks_scheme(settings[key]):  # Else refused.
                settings[key] = path
    for server in settings["tools"].values():
        if server.get("command"):
            server["cwd"] = anchored(server.get("cwd") or ".")
    settings["skills"] = [
        anchored(name) if name.endswith(".py") or os.sep in name else name for name in settings["skills"]
    ]
