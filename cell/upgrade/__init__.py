"""Bringing a store of an earlier format up to this one."""
