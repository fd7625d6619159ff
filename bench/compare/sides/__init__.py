"""One program for each engine, run by that engine's own Python. See `bench.compare.jobs`."""
