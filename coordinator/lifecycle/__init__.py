"""What happens to a mesh's records over time: archive, retention, recovery and revocation."""
