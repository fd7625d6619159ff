"""The proxy variables, read in one way for every HTTP call that leaves the mesh.

The libraries' own `trust_env` would send loopback to the proxy, and add passwords from `~/.netrc`.
"""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
_LOOPBACK = "localhost,127.0.0.1,::1,127.0.0.0/8"


class BadProxy(ValueError):
    """A proxy variable that cannot be used. The message does not quote it, since it may hold a password."""


def proxy_for(url: str, *, https_only: bool = False) -> str | None:
    """The address of the proxy through which to reach `url`, if any.

    `https_only` is for calls to a mesh, whose plain HTTP must stay on the network that is trusted with it.
    """
    target = urlsplit(url)
    if https_only and target.scheme != "https":
        return None
    name = f"{target.scheme}_proxy" if _variable(f"{target.scheme}_proxy") else "all_proxy"
    if not (proxy := _variable(name)):
        return None
    host, port = (target.hostname or "").rstrip("."), target.port or (443 if target.scheme == "https" else 80)
    if any(_covers(entry, host, port) for entry in _exceptions().lower().replace(",", " ").split()):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    raise BadProxy(f"{name.upper()} must be like http://HOST:PORT: correct it, or add the host to NO_PROXY")


def inherited() -> dict[str, str]:
    """The variables that a child process needs to reach the outside as this one does."""
    proxies = {name: value for name in _PROXIES if (value := _variable(name))}
    if proxies:
        proxies["no_proxy"] = "*" if _variable("no_proxy") == "*" else _exceptions()
    authorities = {name: os.environ[name] for name in _AUTHORITIES if name in os.environ}
    return proxies | {name.upper(): value for name, value in proxies.items()} | authorities


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _exceptions() -> str:
    return f"{_variable('no_proxy')},{_LOOPBACK}".strip(",")


def _covers(entry: str, host: str, port: int) -> bool:
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only = entry.rpartition(":")
        if only != str(port):
            return False
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    domain = entry.lstrip("*").strip(".")
    return entry == "*" or host == domain or host.endswith(f".{domain}")
