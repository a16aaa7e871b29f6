"""Timing, and the gate between two builds of a compiler."""
