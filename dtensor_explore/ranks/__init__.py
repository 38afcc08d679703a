"""Ranks as threads of this process, on which DTensor makes one call for real."""
