"""cellmesh against other durable workflow engines: `python -m bench.compare --help`."""
