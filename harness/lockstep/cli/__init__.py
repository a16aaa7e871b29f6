"""The `lockstep` command."""

import os

# By default, NumPy's idle BLAS threads spin for 2**26 cycles, on cores that the workers need.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
