"""Outside parties that we did not write, on loopback: `openssl ts` behind HTTP, and aics-witness."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web

from tests.support.needs import ROOT, free_port, missing, program
from tests.support.runs import until

OPENSSL_CONFIG = """
[tsa]
default_tsa = authority
[authority]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = chain.pem
signer_digest = sha256
default_policy = 1.2.3.4.1
digests = sha256
accuracy = secs:1, millisecs:500
ess_cert_id_alg = sha256
"""


def openssl(folder, *arguments):
    command = [program("openssl", "install it"), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


def certify(folder, name, issuer=None, extensions=("basicConstraints=critical,CA:TRUE",)):
    by = ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"] if issuer else []
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{name}.key"]
    added = [word for each in extensions for word in ("-addext", each)]
    openssl(folder, "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *by, *added)
    return folder / f"{name}.pem"


@asynccontextmanager
async def authority(folder):
    """`url` takes queries, and `root` is its root's file. Setting `answer` replaces what it says."""
    folder.mkdir()
    (folder / "tsa.cnf").write_text(OPENSSL_CONFIG)
    found = SimpleNamespace(folder=folder, root=certify(folder, "root"), answer=None)
    certify(folder, "middle", "root")
    certify(
        folder, "signer", "middle", ["basicConstraints=CA:FALSE", "extendedKeyUsage=critical,timeStamping"]
    )

    # Out of DER's order whatever their bytes are, as many authorities send them.
    chain = [(folder / f"{name}.pem").read_text() for name in ("middle", "root", "signer")]
    (folder / "chain.pem").write_text("".join(chain))

    async def reply(request):
        assert request.content_type == "application/timestamp-query"
        if found.answer is not None:
            return await found.answer()
        (folder / "query").write_bytes(await request.read())
        found.last = openssl(folder, "ts", "-reply", "-config", "tsa.cnf", "-queryfile", "query")
        return web.Response(body=found.last, content_type="application/timestamp-reply")

    app, port = web.Application(), free_port()
    app.router.add_post("/tsr", reply)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    found.url = f"http://127.0.0.1:{port}/tsr"
    try:
        yield found
    finally:
        await runner.cleanup()


@asynccontextmanager
async def witness(folder, ledger_key):
    """It follows the ledger of this verifier key. Gives its `url` and `key`."""
    if not (installed := ROOT / "build/witness").exists():
        missing("the witness is not installed: run .ci/servers")
    folder.mkdir()
    command, address = [sys.executable, "-m", "aics_witness"], f"127.0.0.1:{free_port()}"
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(installed)}}

    async def call(*arguments):
        run = subprocess.check_output
        return await asyncio.to_thread(run, [*command, *arguments], text=True, **options)

    key = (await call("init", "--name", "witness.example/one", "--listen", address)).strip()
    await call("add-log", "--origin", ledger_key.partition("+")[0], "--vkey", ledger_key)
    with (log := folder / "log").open("wb") as errors:
        process = subprocess.Popen([*command, "serve"], stderr=errors, **options)
    try:
        await until(lambda: "listening on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield {"url": f"http://{address}", "key": key}
    finally:
        process.kill()
        process.wait()
