"""The commands of containers and units as plain processes, each host on a loopback address of its own.

Nothing is changed in what a deployment file says but host names and the folders that are mounted.
"""

import json
import random
import re
import shutil
import signal
import ssl
import subprocess
import urllib.request
from pathlib import Path

from tests.support.cli import PATIENCE, environment, eventually
from tests.support.needs import ROOT, missing

DEPLOY = ROOT / "deploy"
SERVICES = """
cellmesh: 1
metadata: {name: services}
nodes:
  table: {type: service_call, service: data, op: execute, sql: create table t (n)}
  put: {type: service_call, service: storage, op: put, input: {key: k, text: x}}
"""


def tool(name):
    found = shutil.which(name, path=ROOT / "build/deploy-tools/bin") or shutil.which(name)
    return found or missing(f"{name} is not installed: run .ci/deploy-tools (needs micromamba)")


def call(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE, **options)
    assert status in (None, done.returncode), f"{words} gave {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def instruction(name):
    """The last of its kind in the Dockerfile."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{name} (.*)$", text, re.MULTILINE)[-1]


def image():
    """The image's entry point and variables, but for its PATH."""
    variables = dict(pair.split("=", 1) for pair in instruction("ENV").split())
    del variables["PATH"]
    return json.loads(instruction("ENTRYPOINT")), variables


def answers(url, ca=None):
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(url, timeout=10):
            return True
    except OSError:
        return False


class Stage:
    def __init__(self, folder):
        self.folder, self.hosts, self._boxes = folder, {}, []
        self._network = f"127.{random.SystemRandom().randint(1, 254)}.{random.SystemRandom().randint(1, 254)}"

    def address(self, host):
        return self.hosts.setdefault(host, f"{self._network}.{len(self.hosts) + 1}")

    def box(self, host, mounts, variables):
        self._boxes.append(Box(self, host, mounts, variables))
        return self._boxes[-1]

    def close(self):
        for box in self._boxes:
            if box.process is not None:
                box.process.kill()
                box.process.wait()
                print(f"--- {box.host}\n{box.log.read_text()[-1500:]}")


class Box:
    """`mounts` maps a path as the container sees it to a path here."""

    def __init__(self, stage, host, mounts, variables):
        self.stage, self.host, self.mounts, self.variables = stage, host, mounts, variables
        self.address, self.log, self.process = stage.address(host), stage.folder / f"{host}.log", None

    def local(self, text):
        if self.mounts:
            paths = "|".join(map(re.escape, sorted(self.mounts, key=len, reverse=True)))
            text = re.sub(rf"(?<![\w/])({paths})\b", lambda found: str(self.mounts[found[1]]), text)
        assert not re.search(r"(?<![\w/])/(etc|var|opt)/", text), f"nothing is mounted there: {text}"
        own = {"0.0.0.0": self.address, "127.0.0.1": self.address}
        return re.sub(r"[\w.-]+(?=:\d{4})", lambda found: (self.stage.hosts | own)[found[0]], text)

    def localise(self, file):
        file.write_text(self.local(file.read_text()))

    def _options(self):
        env = environment(**{name: self.local(value) for name, value in self.variables.items()})
        env["PATH"] += f":{ROOT / 'build/servers/bin'}"
        return {"env": env, "cwd": self.stage.folder, "stdin": subprocess.DEVNULL}

    def run(self, words, status=0):
        return call(*map(self.local, words), status=status, **self._options())

    def uses_services(self, *options, peers=()):
        """Whether the built-in ones work, with their files where the deployment lets a cell write."""
        (self.stage.folder / "services.yaml").write_text(SERVICES)
        run = json.loads(self.run(["cellmesh", "start", "services.yaml", "--json", *options]).stdout)["run"]
        self.run(["cellmesh", "wait", run, *options])
        folders = [box.local("/var/lib/cellmesh/services") for box in (self, *peers)]
        return any(Path(folder, "data/default.sqlite").exists() for folder in folders)

    def start(self, words=None):
        """Without words, as it was started before."""
        self._words = words or self._words
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(self.local, self._words)), stdout=log, stderr=log, **self._options()
            )

    def wait_until(self, healthy):
        def checked():
            assert self.process.poll() is None, self.log.read_text()
            return healthy()

        eventually(checked, f"{self.host} to be healthy")

    def stop(self, grace):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(grace) == 0, self.log.read_text()
        assert "Traceback" not in self.log.read_text()
