"""Fills the folder that `iree_llvmcpu_arm64` and `tflite_arm64` run from.

It holds Debian's static QEMU, Debian's aarch64 Python, and the aarch64 wheels of the runtimes that
are installed here.
"""

import contextlib
import fcntl
import importlib.metadata
import json
import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from lockstep.bench.environments import PIP, run_tool
from lockstep.device import debian
from lockstep.errors import UsageError

CPU = "cortex-a76"
"""That of a Raspberry Pi 5 and of many phones. It has float16 arithmetic and dot products."""

_PYTHON = "3.13"
_SYSTEM = (
    *(f"python{_PYTHON}-minimal", f"libpython{_PYTHON}-minimal", f"libpython{_PYTHON}-stdlib"),
    *"libc6 libgcc-s1 libstdc++6 libexpat1 zlib1g libffi8 libbz2-1.0 liblzma5".split(),
)
_WHEELS = "numpy", "ml_dtypes", "iree-base-runtime", "ai-edge-litert", "flatbuffers"
_PLATFORMS = (
    *(f"manylinux_2_{minor}_aarch64" for minor in range(debian.GLIBC_MINOR, 16, -1)),
    "manylinux2014_aarch64",
)
"""Every tag that Debian's glibc can run. pip takes a `--platform` as it is, with no older ones."""

_RUN = f"""#!/bin/sh
# Runs python3, iree-run-module or the path of any aarch64 program, under QEMU.
here=$(dirname "$(dirname "$(readlink -f "$0")")")
program=$1
shift
case $program in
  python3) program=$here/root/usr/bin/python{_PYTHON} ;;
  iree-run-module) program=$here/site/iree/_runtime_libs/iree-run-module ;;
esac
unset LD_PRELOAD LD_LIBRARY_PATH PYTHONHOME PYTHONSTARTUP PYTHONPYCACHEPREFIX
export PYTHONNOUSERSITE=1 PYTHONPATH="$here/site" OPENBLAS_NUM_THREADS=1
exec "$here/bin/qemu-aarch64" -cpu {CPU} -L "$here/root" "$program" "$@"
"""

# Importing these writes their byte code, which no runner does.
_IMPORTS = """
import binascii, ctypes, dataclasses, difflib, faulthandler, hashlib, importlib.metadata, json
import pathlib, platform, resource, select, shlex, socket, subprocess, tempfile, traceback
import ml_dtypes, numpy.random, numpy.typing, iree._runtime.libs
importlib.metadata.version("numpy")
"""
_LITERT_IMPORTS = "import ai_edge_litert.interpreter, ai_edge_litert.schema_py_generated"


def wanted_wheels() -> dict[str, str]:
    """The versions that are installed here, so that the two machines differ only in their CPU."""
    found = {}
    for name in _WHEELS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def installed_wheels(folder: Path) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / "wheels.json").read_text()))
    return None


def set_up(folder: Path, mirror: str, progress: Callable[[str], None]) -> bool:
    """Returns whether there was anything to do. The folder appears whole or not at all."""
    wheels, partial = wanted_wheels(), folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if installed_wheels(folder) == wheels and _works(folder):
                return False
            shutil.rmtree(partial, ignore_errors=True)
            try:
                _fill(partial, mirror, wheels, progress)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"Cannot set up {folder}: {error.strerror}. It needs 400 MB, in a folder whose "
            "programs may run. Set LOCKSTEP_CACHE_DIR to such a folder."
        ) from None
    return True


def _works(folder: Path) -> bool:
    with contextlib.suppress(UsageError, OSError):
        run_tool([folder / "bin" / "run", "python3", "-c", "import numpy"], "")
        return True
    return False


def _fill(
    folder: Path, mirror: str, wheels: dict[str, str], progress: Callable[[str], None]
) -> None:
    (folder / "bin").mkdir(parents=True)
    _add_qemu(folder, mirror, progress)
    debian.install(mirror, "arm64", _SYSTEM, folder / "root", progress)
    (folder / "root" / "lib").symlink_to("usr/lib")
    pinned = [f"{name}=={version}" for name, version in wheels.items()]
    progress(f"downloading the aarch64 wheels of {', '.join(wheels)}")
    flags = ["--no-compile", "--no-deps", "--only-binary=:all:", f"--python-version={_PYTHON}"]
    flags += [f"--target={folder / 'site'}", *(f"--platform={name}" for name in _PLATFORMS)]
    run_tool(
        [*PIP, "install", *flags, *pinned],
        f"Cannot install {shlex.join(pinned)} for aarch64. This Python needs pip, an index that "
        "it can reach, and released versions of those packages.",
    )
    wrapper = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/run" {} "$@"\n'
    scripts = {"run": _RUN, **{n: wrapper.format(n) for n in ("python3", "iree-run-module")}}
    for name, text in scripts.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    progress("compiling the aarch64 Python's modules, which takes a minute or two")
    code = "import sys; sys.dont_write_bytecode = False" + _IMPORTS
    run_tool(
        [folder / "bin" / "python3", "-c", code + _LITERT_IMPORTS * ("ai-edge-litert" in wheels)],
        "The aarch64 Python does not run under QEMU on this machine.",
    )
    (folder / "wheels.json").write_text(json.dumps(wheels))


def _add_qemu(folder: Path, mirror: str, progress: Callable[[str], None]) -> None:
    """Debian's is linked statically, so it runs on any x86-64 Linux."""
    own, unpacked = folder / "bin" / "qemu-aarch64", folder / "qemu"
    if os.uname().machine == "x86_64":
        is_wanted = "./usr/bin/qemu-aarch64".__eq__
        debian.install(mirror, "amd64", ["qemu-user"], unpacked, progress, is_wanted)
        (unpacked / "usr" / "bin" / own.name).rename(own)
        shutil.rmtree(unpacked)
    elif found := shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64"):
        own.symlink_to(found)
    else:
        raise UsageError(
            f"Lockstep downloads QEMU only for x86_64, and this is {os.uname().machine}. Put "
            "qemu-aarch64 on PATH, and run this again: sudo apt-get install qemu-user-static"
        )
