"""Whole suites: the matrix, its jobs, and the engines that run them."""
