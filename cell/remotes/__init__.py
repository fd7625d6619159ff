"""Joining meshes: calling remotes, following children there, and sending notices to callers."""
