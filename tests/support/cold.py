"""Looking into the blocks of cold records."""

import msgspec

from cellmesh.coordinator.runs.cold.trees import Entry
from cellmesh.journal.compression import decompress


async def in_blocks(store, blobs):
    """The entries of every block in the blob store, whether or not the root names it."""
    root = (await store.cold.current()).root
    cipher, found = store.cold.trees(root).cipher, []
    for name in [name async for name in blobs.names("cold") if "/roots/" not in name]:
        block = msgspec.msgpack.decode(decompress(cipher.decrypt(name, await blobs.get(name))))
        found += [Entry(*each) for each in block if len(each) == len(Entry.__struct_fields__)]
    return found
