"""From a sample to its records: the three questions, and the verdicts."""
