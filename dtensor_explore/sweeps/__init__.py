"""Many ops at once: sweeps and coverage."""
