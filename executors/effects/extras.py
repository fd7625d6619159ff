"""Optional libraries."""

import asyncio
from importlib import import_module

from cellmesh.executors.ports import Rejected


async def require(module: str, extra: str, user: str) -> None:
    """Import off the event loop: a second spent there would delay the cell's lease."""
    try:
        await asyncio.to_thread(import_module, module)
    except ImportError as error:
        raise Rejected(
            f"{user} needs the extra {extra!r} ({error}): "
            f"in a clone of cellmesh, run `pip install '.[{extra}]'`"
        ) from None
