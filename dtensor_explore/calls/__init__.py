"""Calls: each captured once into an immutable sample, and their valid neighbours."""
