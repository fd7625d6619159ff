"""Driving one run, and finding runs to drive."""
