"""Many calls at once: `sweep`, `coverage` and `views`."""
