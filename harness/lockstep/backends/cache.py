"""The compile cache, and the hashes of everything that decides what a program compiles to."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError

FORMAT_VERSION = 1

_SUFFIX = ".entry"
_ABANDONED_SECONDS = 3600


class Cache:
    """An entry is the SHA-256 of its key and contents, then its contents.

    Entries appear by an atomic rename, so a reader sees a whole one or none. One that fails its
    checksum counts as absent. The least recently used go first when the size limit is passed.
    """

    def __init__(self, folder: Path, megabytes: float) -> None:
        self.root = folder
        self.limit = int(megabytes * 2**20)
        self._folder = folder / f"v{FORMAT_VERSION}"
        self.hits = self.misses = 0

    def check_writable(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Cannot write to the cache folder {self.root}: {error.strerror}. "
            "Set LOCKSTEP_CACHE_DIR to a folder that you can write to."
        )

    def program(self, key: Any, build: Callable[[], bytes]) -> bytes:
        """The compiled program stored under a JSON-able key, built and stored if it is absent."""
        data, hit = self._fetch("programs", key, build)
        self.hits += hit
        self.misses += not hit
        return data

    def fact(self, key: Any, find: Callable[[], str]) -> str:
        """Like `program`, for a small text that is slow to work out."""
        return self._fetch("facts", key, lambda: find().encode())[0].decode()

    def _fetch(self, kind: str, key: Any, build: Callable[[], bytes]) -> tuple[bytes, bool]:
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        path = self._folder / kind / f"{name}{_SUFFIX}"
        if (data := self._read(path)) is not None:
            return data, True
        with self._lock(path):
            if (data := self._read(path)) is not None:
                return data, True
            data = build()
            if len(data) < self.limit:
                self._write(path, data)
        self._trim()
        return data, False

    @staticmethod
    def _checksum(path: Path, data: bytes) -> bytes:
        digest = hashlib.sha256(path.name.encode())
        digest.update(data)
        return digest.digest()

    def _read(self, path: Path) -> bytes | None:
        try:
            with path.open("rb") as file:
                checksum, data = file.read(32), file.read()
        except OSError:
            return None
        if checksum != self._checksum(path, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def _write(self, path: Path, data: bytes) -> None:
        partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(self._checksum(path, data))
                file.write(data)
            partial.replace(path)
        except FileNotFoundError:
            pass  # Someone cleared the cache meanwhile.
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise self._unwritable(error) from None

    @contextlib.contextmanager
    def _lock(self, path: Path) -> Iterator[None]:
        """Keeps two processes from both building one entry. Correctness does not depend on it."""
        lock = path.with_suffix(".lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = lock.open("w")
        except OSError as error:
            raise self._unwritable(error) from None
        with file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)

    def _files(self, pattern: str) -> list[tuple[float, int, Path]]:
        found = []
        for path in self._folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
        return sorted(found)

    def _trim(self) -> None:
        files = self._files("*/*")
        size = sum(size for _, size, _ in files)
        for used, length, path in files:
            is_entry = path.suffix == _SUFFIX
            if size > self.limit if is_entry else time.time() - used > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
                size -= length

    def usage(self) -> tuple[int, int]:
        """The number of programs, and the bytes that the cache takes."""
        return len(self._files(f"programs/*{_SUFFIX}")), sum(s for _, s, _ in self._files("*/*"))

    def clear(self) -> None:
        """Removes the cache's own files, and nothing else that the folder may hold."""
        for suffix in (_SUFFIX, ".partial"):
            for _, _, path in self._files(f"*/*{suffix}"):
                try:
                    path.unlink(missing_ok=True)
                except OSError as error:
                    raise self._unwritable(error) from None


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
