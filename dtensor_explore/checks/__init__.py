"""`check` and `run`: a whole model or program on gloo processes."""
