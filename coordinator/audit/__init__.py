"""The auditor: replay of a bundle, with no store, network or skill."""
