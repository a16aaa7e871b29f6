"""Runs compiled programs on another machine, through a launcher. See docs/devices.md."""
