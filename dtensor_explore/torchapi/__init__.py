"""The only part of the package that touches torch's private modules."""
