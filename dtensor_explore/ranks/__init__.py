"""The simulated cluster, and what DTensor really does on it."""
