"""Handing attempts to cells, and running those of this cell."""
