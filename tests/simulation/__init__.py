"""A mesh of real cells on a virtual clock, broken by a seed. docs/promises.md says what it proves."""
