"""What a rerun reuses of an ended run."""
