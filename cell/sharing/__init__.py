"""Sharing slots fairly, and keeping the rate and concurrency limits that hold across the mesh."""
