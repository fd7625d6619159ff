"""Where a serving cell listens, and the address that it gives its peers."""

import socket
import ssl
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from cellmesh.cell.config import Config, ConfigError
from cellmesh.journal.store.options import is_loopback
from cellmesh.journal.store.renewable import Renewable

_ENCRYPT = (
    "set `tls: {cert: FILE, key: FILE, ca: FILE}` in the config file, "
    "or `encrypted_elsewhere: true` if a tunnel or a proxy encrypts the traffic"
)


@dataclass(frozen=True, slots=True)
class Listener:
    socket: socket.socket
    tls: ssl.SSLContext | None
    url: str


def listen(config: Config) -> Listener:
    """Raises `ConfigError`."""
    host, _, port = config.listen.rpartition(":")
    bare = host.removeprefix("[").removesuffix("]")
    if not (bare and port.isdecimal() and int(port) < 2**16):
        raise ConfigError(f"--listen takes HOST:PORT, such as 127.0.0.1:7400, not {config.listen!r}")
    tls = server_tls(config)
    if tls is None and not (config.encrypted_elsewhere or is_loopback(bare)):
        raise ConfigError(f"a cell that listens on {host} needs TLS: {_ENCRYPT}")
    if config.advertise is not None:
        _check_advertised(config.advertise, config.encrypted_elsewhere)
    elif bare in ("0.0.0.0", "::"):
        raise ConfigError(f"peers cannot reach a cell at {host}: give its address with --advertise URL")
    try:
        bound = socket.create_server(
            (bare, int(port)), family=socket.AF_INET6 if ":" in bare else socket.AF_INET
        )
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ConfigError(
            f"cannot listen on {config.listen}: {cause}. Choose another with --listen"
        ) from None
    shown = f"[{bare}]" if ":" in bare else bare
    own = f"{'http' if tls is None else 'https'}://{shown}:{bound.getsockname()[1]}"
    return Listener(bound, tls, (config.advertise or own).rstrip("/"))


def _check_advertised(url: str, encrypted_elsewhere: bool) -> None:
    try:
        place = urlsplit(url)
        plain = place.port != 0 and not (place.username or place.query or place.fragment)
    except ValueError:
        plain = False
    if not (plain and place.scheme in ("http", "https") and place.hostname):
        raise ConfigError(
            "--advertise takes a URL with no user or query, such as https://cell-1.internal:7400"
        )
    if place.scheme == "http" and not (encrypted_elsewhere or is_loopback(place.hostname)):
        raise ConfigError(f"peers will not call {url} without TLS: advertise an https:// URL and {_ENCRYPT}")


def server_tls(config: Config) -> ssl.SSLContext | None:
    """Each handshake uses the certificate that is in the files then."""
    files = config.tls
    try:
        if files.ca is not None:
            ssl.create_default_context(cafile=files.ca)
    except OSError as error:
        raise ConfigError(f"cannot use {files.ca} as `tls.ca`: {error.strerror}. Give a PEM file") from None
    if files.cert is None:
        return None
    renewable = Renewable((files.cert, files.key), partial(_context, files.cert, files.key), ConfigError)

    def use_latest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = renewable.latest()

    context = renewable.latest()
    context.sni_callback = use_latest  # Also called for a client that names no host.
    return context


def _context(cert: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot use {cert} and {key} for TLS: {error.strerror}. "
            "Give a PEM certificate and its own key, without a password"
        ) from None
    return context
