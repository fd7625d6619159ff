"""A real OpenID provider, npm's `oidc-provider`. To a browser it is another site than 127.0.0.1."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.needs import ROOT, missing, program

INSTALLED = ROOT / "build/oidc"
SCRIPT = Path(__file__).with_name("oidc_provider") / "provider.mjs"
CLIENT = {"client_id": "mesh", "client_secret": "a secret: with+marks%"}


def issuer(port):
    return f"http://localhost:{port}"


@asynccontextmanager
async def provider(port, *mesh_urls):
    node = program("node", "install Node.js")
    if not (INSTALLED / "node_modules/oidc-provider").is_dir():
        missing("oidc-provider is not installed: run .ci/servers")
    client = CLIENT | {"redirect_uris": [f"{url}/signin/callback" for url in mesh_urls]}
    process = await asyncio.create_subprocess_exec(
        node, SCRIPT, INSTALLED, str(port), json.dumps(client), stdout=asyncio.subprocess.PIPE
    )
    try:
        while (line := await process.stdout.readline()) != b"listening\n":
            assert line, "the provider did not start"
        yield
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
