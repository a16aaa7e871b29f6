"""StableHLO programs and `jax.jit` functions as a source of models.

`format`, `program`, `files` and `jax_functions` can be imported without JAX. The other modules
import jaxlib, which has MLIR's bindings, so they are imported only once a program has been met.
"""

import contextlib
import functools
import importlib.util

from packaging.version import InvalidVersion, Version

INSTALL = 'Lockstep\'s jax extra. Run: pip install "jax>=0.10.2,<0.11"'

BYTECODE = b"ML\xefR"
"""What MLIR's bytecode starts with."""


class Unreadable(Exception):
    """A program that cannot be parsed, given shapes, or taken apart. The text says why."""


class Invalid(Unreadable):
    """A program that XLA could not run as a whole either."""


@functools.cache
def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("jax", "jaxlib")))


def target_version(data: bytes) -> Version | None:
    """For a portable artifact, the StableHLO that its header says it is for."""
    _, is_named, rest = data[:64].partition(b"StableHLO_v")
    if is_named and data.startswith(BYTECODE):
        with contextlib.suppress(InvalidVersion):
            return Version(rest.partition(b"\0")[0].decode("ascii", "replace"))
    return None
