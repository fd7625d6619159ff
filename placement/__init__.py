"""The ladder that places a step on a cell. Pure."""
