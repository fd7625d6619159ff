"""A cell as a member of the mesh: its lease, its slots and the attempts that it runs."""
