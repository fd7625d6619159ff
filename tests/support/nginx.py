"""A real nginx that ends TLS in front of cells, with the configuration that docs/console.md gives."""

import asyncio
import re
import socket
import subprocess
from contextlib import asynccontextmanager

import trustme

from tests.support.needs import ROOT, program
from tests.support.runs import until

TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@asynccontextmanager
async def nginx(folder, port, cells):
    path = program("nginx", "run .ci/servers")
    certificate = trustme.CA().issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "mesh.crt")
    certificate.private_key_pem.write_to_path(folder / "mesh.key")
    site = re.search("```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.S)[1]
    servers = " ".join(f"server {cell.url.removeprefix('http://')};" for cell in cells)
    site = re.sub(r"upstream cells \{.*?\}", f"upstream cells {{ {servers} }}", site, flags=re.S)
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/ssl", str(folder))
    paths = "".join(f"{name}_temp_path {folder}/nginx-{name};\n" for name in TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid;\n"
        f"events {{}}\nhttp {{\naccess_log off;\n{paths}{site}}}\n"
    )
    process = await asyncio.create_subprocess_exec(
        path, "-e", "stderr", "-p", folder, "-c", "nginx.conf", stdin=subprocess.DEVNULL
    )

    def listens():
        assert process.returncode is None, "nginx did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        await until(listens)
        yield
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
