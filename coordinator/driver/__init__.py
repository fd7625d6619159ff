"""Leases, commits, mailboxes, timers and takeover around the core."""
