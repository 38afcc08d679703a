"""Explanations, pictures and repros, made from records."""
