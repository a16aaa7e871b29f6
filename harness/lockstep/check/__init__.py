"""Checks a model on disk, with no test code."""
