"""The `lockstep` command."""

import os

from lockstep.forkserver import BLAS_SETTINGS

# NumPy reads these as it is imported.
os.environ.update({name: os.environ.get(name, value) for name, value in BLAS_SETTINGS.items()})
