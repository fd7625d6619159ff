"""A network namespace for each host, joined by a bridge in one more. The machine's network is left alone."""

from collections.abc import Sequence

from bench.chaos.namespaces import call, enter_network

SUBNET = "10.77.0"
BRIDGE = f"{SUBNET}.1"
NOBODY = "02:00:00:00:00:00"
"""A hardware address that no host has."""


class Network:
    def __init__(self, hosts: Sequence[str]) -> None:
        """After `own_mounts`, so that the namespaces go with the run. It moves this thread to the bridge."""
        self.addresses = {host: f"{SUBNET}.{number}" for number, host in enumerate(hosts, 2)}
        for host in ("bridge", *hosts):
            call("ip", "netns", "add", host)
            _ip(host, "link set dev lo up")
        _ip("bridge", "link add name switch up type bridge")
        _ip("bridge", f"address add {BRIDGE}/24 dev switch")
        for host, address in self.addresses.items():
            _ip("bridge", f"link add name {host} type veth peer name eth0 netns {host}")
            _ip("bridge", f"link set dev {host} master switch up")
            _ip(host, f"address add {address}/24 dev eth0")
            _ip(host, "link set dev eth0 up")
        enter_network("bridge")

    def on(self, host: str) -> list[str]:
        """What goes before a command. `ip` replaces itself, so the process is the command's own."""
        return ["ip", "netns", "exec", host]

    def cut(self, sender: str, receiver: str) -> None:
        """Packets in this direction vanish, and nobody is told."""
        _ip(sender, f"neighbour replace {self.addresses[receiver]} dev eth0 lladdr {NOBODY} nud permanent")

    def mend(self, sender: str, receiver: str) -> None:
        _ip(sender, f"neighbour delete {self.addresses[receiver]} dev eth0")


def _ip(host: str, command: str) -> None:
    call("ip", "-netns", host, *command.split())
