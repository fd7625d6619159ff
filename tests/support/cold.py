"""Looking into the blocks of cold records."""


async def in_blocks(store, blobs):
    """The entries of every block in the blob store, which must have none that the root does not name."""
    root = (await store.cold.current()).root
    trees = store.cold.trees(root)
    refs = {f"{root.folder}/{ref.name}": ref for top in root.tops async for ref in trees.refs(top)}
    assert {name async for name in blobs.names("cold") if "/roots/" not in name} == set(refs)
    return [entry for ref in refs.values() if not ref.height for entry in await trees.fetch(ref)]
