"""A real S3 server (SeaweedFS) on loopback."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.needs import free_port, program

BUCKET = "blobs"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"


class S3:
    """`with S3(folder) as s3:` gives a bucket at `s3.address`.

    Put all of `s3.environment` in the client's environment: without an endpoint and keys, an S3 client
    looks for them outside this host.
    """

    def __init__(self, folder):
        self._weed = program("weed", "run .ci/servers (needs micromamba), or install conda-forge's seaweedfs")
        self._folder = Path(folder)
        self._ports = {part: (free_port(), free_port()) for part in ("master", "volume", "filer", "s3")}
        self._process = None
        self.address = f"s3://{BUCKET}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3'][0]}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "cell", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [self._weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32"]
        command += ["-master.electionTimeout=300ms", "-master.heartbeatInterval=50ms"]
        command += ["-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        for part, (http, grpc) in self._ports.items():
            command += [f"-{part}.port={http}", f"-{part}.port.grpc={grpc}"]
        with (self._folder / "weed.log").open("ab") as log:
            # One volume is enough, and a new server is slow to add more.
            environment = {**os.environ, "TMPDIR": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=log, stderr=log
            )
        try:
            self._wait_until_writable()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()
        for part, (_, grpc) in self._ports.items():
            # No flag moves these sockets.
            Path(f"/tmp/seaweedfs-{part}-grpc-{grpc}.sock").unlink(missing_ok=True)

    def _wait_until_writable(self):
        """SeaweedFS makes a bucket when an admin first writes to it."""
        bucket = S3Store(
            BUCKET,
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(BaseError, OSError):
                bucket.put("ready", b"yes")
                bucket.delete("ready")
                return
            time.sleep(0.1)
        raise TimeoutError(f"SeaweedFS did not start:\n{(self._folder / 'weed.log').read_text()[-2000:]}")
