"""What each host runs, with its files: three etcd members, an S3 server and three cells, all behind TLS."""

import json
import os
import secrets
import shutil
import sys
from pathlib import Path

import trustme

from bench.chaos.clocks import Clock
from bench.chaos.disks import Disk
from bench.chaos.evidence import EFFECTS
from bench.rig import BUILD, ROOT, BenchError, Rig, environment, etcd_program
from cellmesh.cell.home.folder import Home

STEADY = "steady"
"""The cell that is never killed."""
ZONES = {STEADY: "east", "cell-b": "west", "cell-c": "west"}
CELLS = tuple(ZONES)
MEMBERS = ("etcd-a", "etcd-b", "etcd-c")
CRAMPED = MEMBERS[-1]
"""The member whose disk fills. The others have the machine's, where a sync takes time."""
S3 = "s3"
HOSTS = (*MEMBERS, S3, *CELLS)
FIRST_OFFSETS = dict(zip(CELLS, (2, -7, 9), strict=True))
BLOBS = "s3://blobs/mesh"
S3_PORT = 8333
LEASE_SECONDS = 3
DRAIN_SECONDS = 5


class Layout:
    def __init__(self, rig: Rig, addresses: dict[str, str], kept: Path) -> None:
        """It also gives this process the mesh's settings, in place of any others. The hosts inherit them."""
        self._rig, self.addresses, self._kept = rig, addresses, kept
        self.store = "etcds://" + ",".join(addresses[member] for member in MEMBERS)
        self.disks = {name: Disk(rig, rig.folder / name) for name in (*CELLS, CRAMPED)}
        self.clocks = {cell: Clock(rig.folder / f"{cell}.clock") for cell in CELLS}
        self._authority, self.ca = trustme.CA(), str(rig.folder / "ca.pem")
        self._authority.cert_pem.write_to_path(self.ca)
        self.client = self._issue("client.test", rig.folder / "client")
        self._access_key, self._secret_key = secrets.token_hex(8), secrets.token_hex(16)
        for name in list(os.environ):
            if name.startswith(("AWS_", "SSL_", "OTEL_", "CELLMESH_")) or name.upper().endswith("_PROXY"):
                del os.environ[name]
        os.environ |= self._store_settings() | {
            "AWS_ENDPOINT_URL": f"https://{addresses[S3]}:{S3_PORT}",
            "AWS_ACCESS_KEY_ID": self._access_key,
            "AWS_SECRET_ACCESS_KEY": self._secret_key,
            "AWS_REGION": "us-east-1",
            "SSL_CERT_FILE": self.ca,
        }

    def url(self, cell: str) -> str:
        return f"https://{self.addresses[cell]}:7400"

    def prepare(self, name: str) -> tuple[list[object], dict[str, str]]:
        """Write a host's files, and give its command and environment."""
        if name in MEMBERS:
            return self._member(name), environment()
        if name == S3:
            return self._s3(), environment(WEED_MASTER_VOLUME_GROWTH_COPY_1="1")
        own = {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.disks[name].folder)}
        own["CHAOS_EFFECTS"] = str(self._kept / EFFECTS)
        return self._cell(name), environment(**self._store_settings(), **own)

    def _store_settings(self) -> dict[str, str]:
        cert, key = self.client
        return {"CELLMESH_STORE_CA": self.ca, "CELLMESH_STORE_CERT": cert, "CELLMESH_STORE_KEY": key}

    def _issue(self, subject: str, stem: Path) -> tuple[str, str]:
        issued, cert, key = self._authority.issue_cert(subject), f"{stem}.crt", f"{stem}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key

    def _member(self, name: str) -> list[object]:
        peers = {member: f"http://{self.addresses[member]}:2380" for member in MEMBERS}
        client = f"https://{self.addresses[name]}:2379"
        cert, key = self._issue(self.addresses[name], self._rig.folder / name)
        return [
            etcd_program(),
            f"--name={name}",
            f"--data-dir={name}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peers[name]}",
            f"--initial-advertise-peer-urls={peers[name]}",
            "--initial-cluster=" + ",".join(f"{member}={url}" for member, url in peers.items()),
            f"--cert-file={cert}",
            f"--key-file={key}",
            f"--trusted-ca-file={self.ca}",
            "--client-cert-auth",
        ]

    def _s3(self) -> list[object]:
        """No flag moves some of SeaweedFS's sockets out of /tmp, so its own folder is mounted there."""
        weed = shutil.which("weed", path=BUILD / "servers/bin") or shutil.which("weed")
        if weed is None:
            raise BenchError("SeaweedFS is not installed: run .ci/servers")
        (folder := self._rig.folder / S3).mkdir()
        self._issue(self.addresses[S3], folder / S3)
        keys = {"accessKey": self._access_key, "secretKey": self._secret_key}
        identity = {"name": "cell", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        script = f'exec 9<"$0" && mount --bind {S3} /tmp && cd /tmp && TMPDIR=/tmp exec /proc/self/fd/9 "$@"'
        flags = f"""
            -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.electionTimeout=500ms
            -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0
            -s3 -s3.config=s3.json -s3.ip.bind={self.addresses[S3]} -s3.port={S3_PORT} -s3.port.iceberg=0
            -s3.cert.file={S3}.crt -s3.key.file={S3}.key
        """
        return ["sh", "-c", script, weed, "server", *flags.split()]

    def _cell(self, name: str) -> list[object]:
        """Its home is a copy of the root's, without the root's key."""
        folder, home, topology = self._rig.folder, self.disks[name].folder / "home", {"zone": ZONES[name]}
        Home(self._rig.home).cell_identity(name, topology)
        shutil.copytree(self._rig.home, home, ignore=shutil.ignore_patterns("root.key"))
        self.clocks[name].offset = FIRST_OFFSETS[name]
        cert, key = self._issue(self.addresses[name], folder / name)
        config = {
            "name": name,
            "listen": self.url(name).removeprefix("https://"),
            "tls": {"cert": cert, "key": key, "ca": self.ca},
            "store": self.store,
            "blobs": BLOBS,
            "skills": [str(Path(__file__).with_name("skills.py"))],
            "topology": topology,
            "lease_ttl": LEASE_SECONDS,
            "drain_seconds": DRAIN_SECONDS,
        }
        (folder / f"{name}.json").write_text(json.dumps(config))
        program = [sys.executable, "-P", "-m", "bench.chaos.cell", f"{name}.clock", self._kept]
        return [*program, "cell", "--home", home, "--config", f"{name}.json"]
