"""Whole runs of a document under a cell's config: in this process, or in one that is killed midway."""

import asyncio
import json
import sys
from pathlib import Path

import cellmesh


def written(folder, document, config):
    (folder / "flow.json").write_text(json.dumps(document))
    (folder / "cell.yaml").write_text(json.dumps(config))
    return folder / "flow.json", folder / "cell.yaml"


async def _run(folder, flow, config, key=None):
    async with cellmesh.open(folder / "home", config=config) as mesh:
        return await mesh.wait((await mesh.start(flow, key=key)).id)


async def finished(folder, document, **config):
    return await _run(folder, *written(folder, document, config))


async def killed_and_resumed(folder, server, before, after, document, **config):
    """The `server` answers `before`, the cell dies in its next request, and `after` is for the resume."""
    arguments = (folder, *written(folder, document, config))

    async def kill(request):
        doomed.kill()
        await asyncio.Event().wait()

    server.script = [*before, kill, *after]
    doomed = await asyncio.create_subprocess_exec(sys.executable, "-P", __file__, *arguments)
    assert await doomed.wait() == -9
    return await _run(*arguments, key="once")


if __name__ == "__main__":
    asyncio.run(_run(*map(Path, sys.argv[1:]), key="once"))
