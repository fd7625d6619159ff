"""Schedules, and starting the runs that they call for."""
