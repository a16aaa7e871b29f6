"""Identifies everything outside a program that decides what it compiles to."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from lockstep.backends.cache import Cache

_SCRIPT_BYTES = 1 << 20


def _status(path: Path) -> list[object]:
    """Changes whenever the file does: no program can set a file's ctime back."""
    try:
        s = path.stat()
    except OSError:
        return [str(path)]
    return [str(path), s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns]


def file_digest(path: Path, cache: Cache) -> str:
    def digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        small = path.stat().st_size < _SCRIPT_BYTES
        return digest() if small else cache.fact(["digest", *_status(path)], digest)
    except OSError:
        return "unreadable"


@functools.cache
def host_cpu() -> str:
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        wanted = ("model", "cpu family", "flags", "Features", "CPU part", "isa")
        return "\n".join(line for line in first.splitlines() if line.startswith(wanted))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def named_files(flags: Iterable[str], cache: Cache, depth: int = 0) -> list[str]:
    """Digests of the files that flags name, also inside folders and `@response` files."""
    digests = []
    for flag in flags:
        for word in dict.fromkeys([flag.partition("=")[2], *re.split(r"[=,@:;{}\s]", flag)]):
            if word and os.path.isfile(word):
                digests.append(file_digest(Path(word), cache))
                if flag.startswith("@") and depth < 8:
                    digests += named_files(_words(Path(word)), cache, depth + 1)
            elif word.strip("/.") and os.sep in word and os.path.isdir(word):
                files = sorted(path for path in Path(word).rglob("*") if path.is_file())
                digests += [file_digest(path, cache) for path in files]
    return digests


def _words(path: Path) -> list[str]:
    with path.open(errors="replace") as file:
        return re.findall(r"""[^\s"']+""", file.read(_SCRIPT_BYTES))


class Tool:
    """A compiler, identified by the contents of its binary and of every library that it loads.

    A rebuilt compiler reports the same version, and the binary is a stub around a shared library.
    The dynamic loader's own trace names those files, and sees through wrapper scripts.
    """

    def __init__(self, path: Path, cache: Cache) -> None:
        self.path, self._cache = path, cache
        self._inspect()

    def _inspect(self) -> None:
        done = subprocess.run(
            [self.path, "--version"],
            env={**os.environ, "LD_DEBUG": "libs"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        self.version_text, self._inspected = done.stdout, done.returncode >= 0
        loaded = re.findall(r"(?:calling init|initialize program): (/.+)", done.stderr)
        files = {self.path, *map(Path, loaded)}
        if not loaded:  # Only glibc's loader has the trace.
            folder = self.path.resolve().parent
            files |= {*folder.glob("*IREECompiler*"), *folder.glob("../lib/*IREECompiler*")}
        with self.path.open("rb") as file:
            is_script = file.read(2) == b"#!"
        if is_script:
            named = [Path(word) for word in _words(self.path) if os.path.isfile(word)]
            files |= {path for path in named if os.access(path, os.X_OK)}
        self._files = sorted(files)
        self._seen = [_status(path) for path in self._files]
        self._digests: list[str] | None = None

    def identity(self) -> list[str]:
        """Current at every call: the compiler may be rebuilt while a worker lives."""
        if not self._inspected or self._seen != [_status(path) for path in self._files]:
            self._inspect()  # A run that was killed may not have named every library.
        if self._digests is None:
            self._digests = sorted(file_digest(path, self._cache) for path in self._files)
        return self._digests
