"""A real etcd cluster on loopback, whose members can be killed, frozen and restarted."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import trustme

from tests.support.needs import free_port, program

HOW = "run .ci/servers (needs micromamba), or `apt-get install etcd-server etcd-client`"


class Member:
    def __init__(self, folder, name):
        self.name = name
        self.target = f"127.0.0.1:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.log = folder / f"{name}.log"
        self.command = []
        self.process = None
        self.frozen = False

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None and not self.frozen

    def start(self):
        """Also restarts it, with its data. `Etcd.leader` waits until the cluster works."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.frozen = False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        self.frozen = True

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False


class Etcd:
    """`with Etcd(folder, members=3) as etcd:` gives a cluster that has a leader.

    With `tls`, it wants a client certificate, and `options` holds the files as StoreOptions names them.
    """

    def __init__(self, folder, members=1, *, tls=False, flags=()):
        server = program("etcd", HOW)
        self._client = program("etcdctl", HOW)
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._scheme = "https" if tls else "http"
        self._client_flags = []
        self.options = {}
        self.members = [Member(self._folder, f"member{n}") for n in range(members)]
        self.address = f"{'etcds' if tls else 'etcd'}://{','.join(m.target for m in self.members)}"
        common = [
            f"--initial-cluster={','.join(f'{m.name}={m.peer_url}' for m in self.members)}",
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *(self._issue_certificates() if tls else ()),
            *flags,
        ]
        for member in self.members:
            member.command = [
                server,
                f"--name={member.name}",
                f"--data-dir={self._folder / member.name}",
                f"--listen-client-urls={self._scheme}://{member.target}",
                f"--advertise-client-urls={self._scheme}://{member.target}",
                f"--listen-peer-urls={member.peer_url}",
                f"--initial-advertise-peer-urls={member.peer_url}",
                *common,
            ]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start every member that is not running, and wait for a leader."""
        for member in self.members:
            if member.frozen:
                member.thaw()
            elif not member.running:
                member.start()
        self.leader()

    def kill(self):
        for member in self.members:
            member.kill()

    def leader(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            for member in self.members:
                try:
                    status = self.status(member) if member.running else None
                except subprocess.CalledProcessError:
                    continue
                if status and status.get("leader") == status["header"]["member_id"]:
                    return member
            time.sleep(0.05)
        raise TimeoutError(f"etcd elected no leader:\n{self.members[0].log.read_text()[-2000:]}")

    def status(self, member=None):
        return json.loads(self.control("endpoint", "status", "-w", "json", member=member))[0]["Status"]

    def control(self, *arguments, member=None):
        """Run etcdctl, and give its output."""
        member = member or next(member for member in self.members if member.running)
        return subprocess.run(
            [self._client, f"--endpoints={self._scheme}://{member.target}", *self._client_flags, *arguments],
            env={**os.environ, "ETCDCTL_API": "3"},
            capture_output=True,
            check=True,
            text=True,
            errors="replace",
        ).stdout

    def require_login(self, user, password, namespace="cellmesh"):
        """Turn auth on, with a user who may touch that namespace alone."""
        self.control("user", "add", "root:root-password")
        self.control("user", "grant-role", "root", "root")
        self.control("user", "add", f"{user}:{password}")
        self.control("role", "add", user)
        self.control("role", "grant-permission", user, "--prefix", "readwrite", f"{namespace}/")
        self.control("user", "grant-role", user, user)
        self.control("auth", "enable")
        self._client_flags.append("--user=root:root-password")

    def _issue_certificates(self):
        authority = trustme.CA()
        server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("cell.test")
        files = {}
        for name, pem in {
            "ca": authority.cert_pem,
            "cert": client.cert_chain_pems[0],
            "key": client.private_key_pem,
            "server-cert": server.cert_chain_pems[0],
            "server-key": server.private_key_pem,
        }.items():
            files[name] = str(self._folder / f"{name}.pem")
            pem.write_to_path(files[name])
        self.options = {name: files[name] for name in ("ca", "cert", "key")}
        self._client_flags += [f"--cacert={files['ca']}", f"--cert={files['cert']}", f"--key={files['key']}"]
        return [
            f"--cert-file={files['server-cert']}",
            f"--key-file={files['server-key']}",
            f"--trusted-ca-file={files['ca']}",
            "--client-cert-auth",
        ]
