"""Compares a converted or quantised program with its model, layer by layer. It needs only NumPy."""
