"""The `cellmesh` command, with a cell that writes down each second how many tasks it has."""

import asyncio
import os
from pathlib import Path

from cellmesh.__main__ import main
from cellmesh.cell.runtime.server import Server

_serve = Server.serve


def _count_tasks() -> None:
    draft = Path(f"tasks-{os.getpid()}.new")
    draft.write_text(str(len(asyncio.all_tasks())))
    draft.replace(draft.with_suffix(""))
    asyncio.get_running_loop().call_later(1, _count_tasks)


async def _counted(server: Server) -> None:
    _count_tasks()
    await _serve(server)


if __name__ == "__main__":
    Server.serve = _counted
    main()
