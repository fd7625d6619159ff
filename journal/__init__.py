"""Entries, keys, chains and bundles. Only `store` does I/O."""
