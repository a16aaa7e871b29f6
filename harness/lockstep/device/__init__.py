"""Prepares an emulated ARM machine, and packs inputs for a device that has no Python."""
