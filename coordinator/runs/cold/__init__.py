"""The records of old finished runs, which move to the blob store and are still read as keys of the store."""
