"""The decorator, the test case and the pytest plugin. Users import `lockstep.tf_test_utils`."""
