"""Traces, runs, lowers, saves, widens and cuts TensorFlow graphs.

All use of TensorFlow's private API lives in this package.
"""
