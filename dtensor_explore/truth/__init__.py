"""Ground truth: is a rule true? Plain tensors only; DTensor's rules have no say here."""
