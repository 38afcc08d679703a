"""Writing a strategy: trying a rule, generalising one, and drafting."""
