"""Lockstep tests whether a TensorFlow model computes the same thing on every backend.

Tests import `lockstep.tf_test_utils`. This module imports nothing, so that the command line,
the pytest plugin and the workers start without TensorFlow.
"""

__version__ = "0.1.0"
