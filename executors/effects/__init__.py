"""The I/O behind skills, tools, models and services."""
