"""Read-only rows: what every source has in common, and mapped tables."""
