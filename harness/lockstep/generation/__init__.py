"""Judges a language model as it generates, one token after another."""
