"""The client contract, on a store."""
