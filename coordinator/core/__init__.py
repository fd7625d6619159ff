"""The state machine of a run. It does no I/O: time and randomness arrive in records."""
