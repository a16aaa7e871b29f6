"""The script that a worker process runs: `python worker_main.py FD MODULE`.

The interpreter may be one that has a backend's runtime and NumPy, but no Lockstep. So this loads
the package from beside this file, without exposing the test environment's other packages.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.resolve()]
    spec = importlib.util.spec_from_file_location("lockstep", here.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["lockstep"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["lockstep"])
    importlib.import_module(sys.argv[2]).serve(int(sys.argv[1]))
