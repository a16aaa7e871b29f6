"""What the commands that take a bundle share."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.errors import UsageError
from lockstep.record import manifest
from lockstep.settings import Settings

if TYPE_CHECKING:
    from lockstep.backends.registry import BackendSpec
    from lockstep.record.bundle import Bundle

OPTIONS = (
    "target_backends",
    "reference_backend",
    "iree_compile",
    "iree_compile_flags",
    "iree_weights",
    "iree_shapes",
    "vulkan_device",
    "backend_timeout",
    "cache_dir",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="A folder under failures/.")


def open_bundle(folder: Path) -> Bundle:
    """The folder is checked first, because importing TensorFlow takes seconds."""
    data = manifest.read(folder)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from lockstep.record import bundle

    return bundle.read(folder, data)


def pairs(
    arguments: argparse.Namespace, settings: Settings, bundle: Bundle
) -> list[list[BackendSpec]]:
    """The reference with each backend to look at: those that failed, or those of the flag."""
    from lockstep.diagnose.replay import specs_for

    names = (arguments.target_backends and settings.target_backends) or bundle.failed
    reference, *others = specs_for(bundle, list(names), settings)
    if not others and reference.name not in bundle.failed:
        raise UsageError(f"{reference.name} is the reference. Name another backend to look at.")
    return [[reference, other] for other in others] or [[reference]]


def progress(text: str) -> None:
    """One changing line on a terminal, and plain lines in a log. Empty text clears the line."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text[:78]}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)
