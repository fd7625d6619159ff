"""A mesh under load while its processes and network fail: `python -m bench.chaos --help`."""
