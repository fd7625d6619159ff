"""Keeping the end of the store's quota free for cancels, archiving and leases, which are what make room."""

from cellmesh.journal.store.contract import Full, Space, Store

TIGHT_SHARE = 0.65
"""Of the quota. From here on starts and messages are refused."""
HOLDING_SHARE = 0.7
"""Runs that grow are held. They go on once the store is no longer tight, so they are not freed at once."""
CRITICAL_SHARE = 0.85
"""Every run is held, unless it is ending."""
ADVICE = "cancel the runs that grow, check that runs are archived, shorten retention, or raise the quota"
HELD = f"the store is near its quota. The run goes on by itself once there is room: {ADVICE}"


def described(space: Space) -> str:
    return f"{space.share:.0%} of its quota of {space.quota / 2**20:,.0f} MiB"


async def require(store: Store, what: str) -> None:
    """For new work. Raises `Full`."""
    if (space := await store.space()) is not None and space.share >= TIGHT_SHARE:
        raise Full(f"the store uses {described(space)}, and takes no new {what} until it has room: {ADVICE}")
