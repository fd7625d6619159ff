"""Keeping what the run mounts and connects from the rest of the machine."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from bench.rig import BenchError

NETWORKS = Path("/run/netns")
"""Where `ip` mounts the network namespaces that it names."""
CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


def own_mounts() -> None:
    """From now on this thread's mounts are seen only by what it starts, and go when the last of that ends."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "mount", "fallocate", "setpriv"))):
        raise BenchError("the chaos run makes namespaces: run it as root, with iproute2 and util-linux")
    _libc("unshare", CLONE_NEWNS)
    call("mount", "--make-rprivate", "/")
    NETWORKS.mkdir(exist_ok=True)
    call("mount", "-t", "tmpfs", "tmpfs", NETWORKS)


def enter_network(name: str) -> None:
    """For this thread, and those that it starts."""
    with (NETWORKS / name).open() as namespace:
        _libc("setns", namespace.fileno(), CLONE_NEWNET)


def call(*command: object) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")


def _libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise BenchError(f"`{function}` failed: {os.strerror(ctypes.get_errno())}")
