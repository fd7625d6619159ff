"""Skills that put their argument into everything that a skill can write."""

import asyncio
import logging
import os
import sys
from pathlib import Path

import cellmesh


@cellmesh.skill
async def spread(mark: str):
    print(f"{mark}-print")
    print(f"{mark}-stderr", file=sys.stderr)
    logging.getLogger("shop").warning("%s-record", mark)
    file = cellmesh.File.create(f"{mark}-filename.txt")
    file.path.write_text(f"{mark}-file")
    cellmesh.context().heartbeat(f"{mark}-heartbeat")
    while not Path(os.environ["TEST_MESH_FOLDER"], "gates", "seen").exists():
        await asyncio.sleep(0.02)
    return {"file": file, "text": f"{mark}-output"}


@cellmesh.skill
def enlarge(text: str, mark: str) -> str:
    print(f"{mark}-longlog", os.urandom(4000).hex(), os.urandom(4000).hex(), sep="\n")
    return f"{os.urandom(150_000).hex()} {mark}-spilled"


@cellmesh.skill
def fail(mark: str):
    raise ValueError(f"{mark}-error")
