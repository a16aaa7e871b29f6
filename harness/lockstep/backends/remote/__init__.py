"""Runs compiled programs on another machine, through a launcher. See docs/guides/devices.md."""
