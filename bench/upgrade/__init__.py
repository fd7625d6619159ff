"""A mesh of the last release, with live runs, upgraded as CHANGELOG.md says."""
