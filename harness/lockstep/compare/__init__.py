"""Tolerances, verdicts and the text of a mismatch. Pure NumPy."""
