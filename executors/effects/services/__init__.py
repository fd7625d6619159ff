"""The six services of `service_call`."""
