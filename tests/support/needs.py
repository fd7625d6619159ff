"""What some tests need from outside. Without it a test is skipped, but in CI a missing program fails it."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, how):
    """The path of a program, from PATH or from the folder that `.ci/servers` installs into."""
    found = shutil.which(name) or shutil.which(name, path=ROOT / "build/servers/bin")
    return found or missing(f"{name} is not installed: {how}")


def outside_data(name):
    """These data sets are not part of the project, so even CI may lack them."""
    path = ROOT.parent / "shared/data" / name
    return path if path.exists() else pytest.skip(f"the outside data set {name} is not in ../shared/data")


def free_port():
    """A closed connection keeps it from other tests for a minute. A server binds it with SO_REUSEADDR."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]
