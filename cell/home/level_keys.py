"""The level keys that a process works with: the public ones from the store, the private from its home."""

from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import HomeError
from cellmesh.coordinator.runs import keys
from cellmesh.journal.certificates import Trust
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import Levels, keys_of
from cellmesh.journal.store.contract import Created, Put, Store


async def keyring(home: Home, trust: Trust, store: Store, clearance: str | None) -> Keyring:
    """The first process that has the mesh's public level keys leaves them in the store, for all others."""
    grants = home.grants()
    while (item := await store.get(keys.LEVELS)) is None:
        if not grants and home.root_key_file.exists() and not home.has_granted():
            home.make_level_keys(trust, home.root_key("make the level keys"))
            home.renew_grants(trust)
            grants = home.grants()
        if not grants:
            raise HomeError(
                f"neither {home.path} nor the store has the mesh's level keys: start a cell first, or use "
                "a home that is enrolled"
            )
        newest = max(
            (grant.levels for grant in grants), key=lambda each: Levels.checked(trust, each).generation
        )
        await store.commit([Put(keys.LEVELS, newest)], [Created(keys.LEVELS, 0)])
    if clearance is not None:
        grants = [grant.up_to(trust.levels.index(clearance)) for grant in grants]
    return Keyring(trust.levels, Levels.checked(trust, item.value), keys_of(grants))
