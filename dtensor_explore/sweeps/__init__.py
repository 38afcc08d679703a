"""Many ops at once: `sweep` and `coverage`."""
