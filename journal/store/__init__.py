"""The key-value and blob contracts and their back ends, which know nothing of entries."""
