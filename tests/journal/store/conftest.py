import pytest

from cellmesh.journal.store.addresses import StoreOptions, open_store


@pytest.fixture
async def connect():
    """Opens stores, and closes them after the test."""
    stores = []

    async def opened(address, **options):
        stores.append(await open_store(str(address), StoreOptions(**options)))
        return stores[-1]

    yield opened
    for store in stores:
        await store.close()
