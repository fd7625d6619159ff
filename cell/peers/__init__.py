"""Calls between cells: jobs go out, and signed receipts come back."""
