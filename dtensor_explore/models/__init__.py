"""`check`: a whole module, once as it is and once on the ranks."""
