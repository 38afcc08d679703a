"""Placements: their notation, and splitting a tensor over ranks and putting it together."""
