"""The compile cache: a folder of checksummed entries, shared by any number of processes."""

import contextlib
import fcntl
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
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
        """Saves two processes from building one entry. Correctness does not depend on it."""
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
