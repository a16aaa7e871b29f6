"""Set up or remove a converter that needs an environment of its own."""

import argparse
import importlib.metadata
import shutil
import site
import sys
from pathlib import Path

from lockstep.backends import litert_torch
from lockstep.bench import environments
from lockstep.cli.arguments import print_json
from lockstep.console import progress
from lockstep.errors import UsageError
from lockstep.settings import Settings
from lockstep.sources import opening

OPTIONS = ("cache_dir",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("converter", choices=("litert_torch",))
    parser.add_argument("--remove", action="store_true", help="Delete its environment.")


def _build(folder: Path) -> None:
    """The new environment also sees this one's packages, so PyTorch is not installed again."""
    if not (source := opening.formats()["torch"]).is_installed:
        raise UsageError(f"litert_torch needs {source.install}")
    progress(f"Installing {litert_torch.REQUIREMENT}")
    headline = f"Cannot install {litert_torch.REQUIREMENT}."
    environments.run_tool([sys.executable, "-m", "venv", "--without-pip", folder], headline)
    (packages,) = folder.glob("lib/*/site-packages")
    outer = (entry for entry in sys.path if entry in site.getsitepackages() or "-packages" in entry)
    (packages / "outer.pth").write_text("\n".join(outer), "utf-8")
    pip = folder / "bin" / "python", *environments.PIP[1:], "install", "--no-warn-conflicts"
    pinned = f"torch=={importlib.metadata.version('torch')}"
    environments.run_tool([*pip, litert_torch.REQUIREMENT, pinned], headline)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    folder = litert_torch.folder_in(settings.cache_dir)
    if arguments.remove:
        text = f"Removed {folder}" if folder.exists() else f"There is no {folder}"
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with environments.held(folder, _build, environments.KEPT):
            text = f"Set up {folder}\nThe backend tflite now takes PyTorch models."
    progress.clear()
    if arguments.json:
        print_json(path=str(folder))
    else:
        print(text)
    return 0
