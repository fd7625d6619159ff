"""A cell: its configuration, and the wiring of store, coordinator and worker."""
