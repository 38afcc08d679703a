"""Writing a strategy: trying a rule, drafting one, and seeing what changed."""
