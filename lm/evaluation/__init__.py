"""Exact log-probabilities of a text, with or without memory at test time."""
