"""Ranks to run on: threads for one op, and processes for a program."""
