"""Pickled tables name `engine.records`, so that module stays."""
