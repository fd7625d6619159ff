"""The process of a cell: its lease session, its server and its background tasks."""
