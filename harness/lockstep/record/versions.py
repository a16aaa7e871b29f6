"""The versions that stored files note."""

import contextlib
import importlib.metadata
import platform

import lockstep

_PACKAGES = (
    "tensorflow",
    "keras",
    "numpy",
    "iree-base-compiler",
    "iree-base-runtime",
    "ai-edge-litert",
)


def versions() -> dict[str, str]:
    found = {"lockstep": lockstep.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return {**found, "platform": platform.platform()}
