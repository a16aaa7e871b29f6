"""From a bundle to the op at fault, and to a bug report."""
