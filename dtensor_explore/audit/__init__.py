"""Many ops at once: sweeps, coverage, and saved tables."""
