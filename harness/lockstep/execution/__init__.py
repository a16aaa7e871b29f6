"""Runs a call on every backend, and judges it."""
