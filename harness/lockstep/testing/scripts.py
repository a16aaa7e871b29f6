"""Runs a test file as `python file.py` would, in a process that has already started."""

import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path


def run_as_main(file: str, args: Sequence[str], ran_tests: Callable[[], bool]) -> object:
    """Returns its exit code. If the file does not run its tests, absl's `main` does."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = file
    if "__mp_main__" in sys.modules:  # The name that multiprocessing's children know it by.
        sys.modules["__mp_main__"] = module
    sys.argv = [file, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    try:
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
    except SystemExit as stop:
        if stop.code or ran_tests():
            return stop.code
    if not ran_tests():
        from absl.testing import absltest

        try:
            absltest.main()
        except SystemExit as stop:
            return stop.code
    return 0
