"""Other meshes: those that this one calls, and those that call it."""
