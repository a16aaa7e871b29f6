"""The one engine: a `Session` runs a call on every backend, and gives a `Comparison`."""
