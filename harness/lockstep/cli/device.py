"""Set up or remove the emulated machine that the arm64 backends run on."""

import argparse
import shutil

from lockstep.backends import arm64
from lockstep.cli.arguments import print_json
from lockstep.console import progress
from lockstep.device import arm64_setup, debian
from lockstep.settings import Settings

OPTIONS = ("cache_dir",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("setup", "remove"))
    parser.add_argument("device", choices=("arm64",))
    parser.add_argument("--mirror", default=debian.MIRROR, help="The URL of a mirror of Debian.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    folder = arm64.folder_in(settings.cache_dir)
    if arguments.action == "remove":
        text = f"Removed {folder}" if folder.exists() else f"There is no {folder}"
        shutil.rmtree(folder, ignore_errors=True)
    elif arm64.is_native():
        text = "This machine is aarch64, so iree_llvmcpu_arm64 and tflite_arm64 need no emulator."
    else:
        is_new = arm64_setup.set_up(folder, arguments.mirror, progress)
        text = f"{'Set up' if is_new else 'Already set up:'} {folder}\n"
        if "ai-edge-litert" in arm64_setup.wanted_wheels():
            text += "iree_llvmcpu_arm64 and tflite_arm64 are ready."
        else:
            text += (
                "iree_llvmcpu_arm64 is ready. For tflite_arm64, run this again after: "
                "pip install ai-edge-litert"
            )
    progress.clear()
    if arguments.json:
        print_json(path=str(folder), packages=arm64_setup.installed_wheels(folder))
    else:
        print(text)
    return 0
