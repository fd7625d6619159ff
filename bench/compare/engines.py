"""What is compared, and the servers that each needs. No two engines share a server or a file."""

import os
import re
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass

from bench.compare import installs
from bench.rig import Rig, free_port


@dataclass(frozen=True)
class Engine:
    name: str
    side: str
    """Its module in `bench.compare.sides`."""
    prepare: Callable[[Rig], list[object]]
    """Starts its servers, and gives the side's arguments."""
    setup: str
    chains_only: bool = False
    http: bool = False
    """Its runs are started and awaited over HTTP."""

    @property
    def peer(self) -> bool:
        return self.side in installs.PACKAGES


def _two_cells(rig: Rig) -> list[object]:
    store, names = rig.etcd(), ["a", "b"]
    rig.cells(names, store)
    return [rig.home, store, *names]


def _sqlite(rig: Rig) -> list[object]:
    return [f"sqlite:///{rig.folder}/peer.db"]


def _postgres(rig: Rig) -> list[object]:
    data, port, account = rig.folder / "postgres", free_port(), {}
    data.mkdir()
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        account = {"user": "nobody"}
        shutil.chown(data, **account)
        rig.folder.chmod(0o711)
    rig.run(installs.server("initdb"), data, "--username=bench", "--auth=trust", "-E", "UTF8", **account)
    flags = ["-D", data, "-h", "127.0.0.1", "-p", port, "-c", "unix_socket_directories="]
    server = rig.spawn(installs.server("postgres"), *flags, stop=signal.SIGQUIT, **account)
    url = f"postgresql://bench@127.0.0.1:{port}/postgres"
    rig.wait_for(server, "PostgreSQL", lambda: not rig.spawn(installs.server("pg_isready"), "-d", url).wait())
    return [url]


def _temporal(rig: Rig) -> list[object]:
    program, port = installs.server("temporal"), free_port()
    flags = [
        "--headless",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--log-level=error",
        "--db-filename=temporal.db",
    ]
    flags += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
    # The server would otherwise ask its makers for the latest version, and read the user's profiles.
    private = {"TEMPORAL_VERSION_CHECK_DISABLED": "true", "HOME": str(rig.folder)}
    server = rig.spawn(program, "server", "start-dev", *flags, env=private)
    address = f"127.0.0.1:{port}"
    probe = [program, "operator", "namespace", "describe", "--namespace=default", f"--address={address}"]
    rig.wait_for(server, "Temporal", lambda: not rig.spawn(*probe, env=private).wait())
    return [address]


def _restate(rig: Rig) -> list[object]:
    """Its server looks for a new release when it starts, so it gets a network with nothing but loopback."""
    program = installs.restate_server()
    (rig.folder / "restate.toml").write_text(_RESTATE)
    rig.isolate()
    rig.spawn(program, "--no-logo", "--config-file", "restate.toml")
    return []


def _serving_cell(rig: Rig) -> list[object]:
    rig.cells(["a"])
    return [rig.home, re.findall(r"is ready at (\S+)", rig.log.read_text())[0]]


_RESTATE = """
disable-telemetry = true
log-filter = "error"
listen-mode = "tcp"
default-num-partitions = 2
bind-address = "127.0.0.1:5122"
ingress.bind-address = "127.0.0.1:8080"
admin.bind-address = "127.0.0.1:9070"
"""
_TEMPORAL = (
    f"no workflow sandbox; the development server of CLI {installs.TEMPORAL_CLI} on SQLite (WAL, FULL)"
)

ENGINES = [
    Engine(
        "cellmesh-sqlite", "cellmesh", lambda rig: [rig.home, ""], "an embedded cell on SQLite, as shipped"
    ),
    Engine(
        "cellmesh-workers",
        "cellmesh",
        lambda rig: [rig.home, "", "--worker"],
        "the same, with the skills in a worker process",
    ),
    Engine(
        "cellmesh-http", "http", _serving_cell, "a `cellmesh cell` on SQLite, called over HTTP", http=True
    ),
    Engine(
        "cellmesh-etcd", "cellmesh", lambda rig: [rig.home, rig.etcd()], "an embedded cell on one etcd member"
    ),
    Engine(
        "cellmesh-cells",
        "cellmesh",
        _two_cells,
        "an embedded cell on etcd coordinates, and two `cellmesh cell` processes take the steps in turn",
        chains_only=True,
    ),
    Engine(
        "etcd-transaction",
        "etcd",
        lambda rig: [rig.home, rig.etcd()],
        "no engine: two comparisons and one put, from gRPC's asyncio client",
        chains_only=True,
    ),
    Engine(
        "restate",
        "restate",
        _restate,
        f"server {installs.RESTATE}, one node with two partitions; the service on Granian over HTTP/2",
        http=True,
    ),
    Engine("dbos-sqlite", "dbos", _sqlite, "switched to WAL"),
    Engine("dbos-postgres", "dbos", _postgres, "as shipped"),
    Engine("langgraph-sqlite", "langgraph", _sqlite, 'durability="sync"'),
    Engine("langgraph-postgres", "langgraph", _postgres, 'durability="sync", a pool of 20'),
    Engine("temporal-activities", "temporal", _temporal, f"activities; {_TEMPORAL}"),
    Engine(
        "temporal-local",
        "temporal",
        lambda rig: [*_temporal(rig), "local"],
        f"local activities, which are not synced one by one; {_TEMPORAL}",
    ),
]
