"""The operations on steps that wait."""
