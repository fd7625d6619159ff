"""A network namespace for each host, joined by a bridge in one more. The machine's network is left alone."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from bench.rig import BenchError

SUBNET = "10.77.0"
BRIDGE = f"{SUBNET}.1"
NOBODY = "02:00:00:00:00:00"
"""A hardware address that no host has."""
CLONE_NEWNET = 0x40000000


class Network:
    def __init__(self, cleanup: ExitStack, hosts: Sequence[str]) -> None:
        if os.geteuid() != 0 or shutil.which("ip") is None:
            raise BenchError(
                "the chaos run makes network namespaces: run it as root, with iproute2 installed"
            )
        self._prefix = f"cellmesh-chaos-{os.getpid()}-{os.urandom(2).hex()}"
        self.addresses = {host: f"{SUBNET}.{number}" for number, host in enumerate(hosts, 2)}
        for host in ("bridge", *hosts):
            cleanup.callback(
                subprocess.run, ["ip", "netns", "delete", self._namespace(host)], capture_output=True
            )
            _ip("netns", "add", self._namespace(host))
            self._ip(host, "link set dev lo up")
        self._ip("bridge", "link add name switch up type bridge")
        self._ip("bridge", f"address add {BRIDGE}/24 dev switch")
        for host, address in self.addresses.items():
            self._ip("bridge", f"link add name {host} type veth peer name eth0 netns {self._namespace(host)}")
            self._ip("bridge", f"link set dev {host} master switch up")
            self._ip(host, f"address add {address}/24 dev eth0")
            self._ip(host, "link set dev eth0 up")

    def enter(self) -> None:
        """Move this thread, and those that it starts, to the bridge. From there every host can be reached."""
        with open(f"/run/netns/{self._namespace('bridge')}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise BenchError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")

    def on(self, host: str) -> list[str]:
        """What goes before a command. `ip` replaces itself, so the process is the command's own."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def cut(self, sender: str, receiver: str) -> None:
        """Packets in this direction vanish, and nobody is told."""
        self._ip(
            sender, f"neighbour replace {self.addresses[receiver]} dev eth0 lladdr {NOBODY} nud permanent"
        )

    def mend(self, sender: str, receiver: str) -> None:
        self._ip(sender, f"neighbour delete {self.addresses[receiver]} dev eth0")

    def _namespace(self, host: str) -> str:
        return f"{self._prefix}-{host}"

    def _ip(self, host: str, command: str) -> None:
        _ip("-netns", self._namespace(host), *command.split())


def _ip(*arguments: str) -> None:
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"`ip {' '.join(arguments)}` failed: {done.stderr.strip()}")
