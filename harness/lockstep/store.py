"""Keeps large arrays in temporary files, which every process of a run maps instead of copying.

A file has no name, so it is gone as soon as no process maps it, however the run ends. Other
processes open it through its owner's descriptor in /proc. What is stored never changes.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from lockstep.arrays import Array, dtype_name, from_bytes, same_bits, to_bytes
from lockstep.errors import UsageError

Key = TypeVar("Key")

LEAST_BYTES = 256 << 10
"""A smaller array is quicker to copy."""

_FILE_BYTES, _IN_MEMORY_BYTES = 512 << 20, 128 << 20
_TOKEN_BYTES, _OF_WEIGHTS = 16, b"w"


class Place(NamedTuple):
    """Where another process finds a stored array."""

    path: str
    token: str
    """The file's first bytes, as a descriptor's number may have been used again."""
    offset: int


class _File(mmap.mmap):
    """Each array that it holds keeps it open."""

    descriptor: int
    place: Place
    origin: str
    """The path that it was opened by, which is that of the process that made it."""
    address: int
    used: int
    contents: dict[bytes, list[int]]
    """The offsets of its arrays, by a hash of a sample of each."""
    private: weakref.ref[_Private] | None = None

    @classmethod
    def of(cls, descriptor: int, origin: str = "") -> _File:
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        file = cls(descriptor, 0, access=mmap.ACCESS_READ)
        weakref.finalize(file, _close, descriptor, os.getpid()).atexit = False
        file.descriptor, file.place = descriptor, Place(path, file[:_TOKEN_BYTES].hex(), 0)
        file.address, file.used, file.contents = file.part(0, 1).ctypes.data, mmap.PAGESIZE, {}
        file.origin, _files[file.place.token] = origin or path, file
        return file

    def part(self, offset: int, size: int) -> Array:
        return np.frombuffer(self, np.uint8, size, offset)


class _Private(mmap.mmap):
    """A mapping whose pages are copied when they are written to."""

    given: list[range]


def _close(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A fork server has replaced its descriptors.
        os.close(descriptor)


_files: weakref.WeakValueDictionary[str, _File] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _after_fork() -> None:
    """The child may outlive the owner of the files, so it takes their arrays as plain ones."""
    global _lock
    _lock = threading.RLock()
    _files.clear()


os.register_at_fork(after_in_child=_after_fork)


class Store:
    """Appends arrays to files of its own. The first few stay in memory, as they are."""

    def __init__(self) -> None:
        self._in_memory, self._token = _IN_MEMORY_BYTES, ""

    def add(self, array: Array) -> Array:
        """An equal array. It is read-only if it is stored."""
        if not _is_storable(array) or place_of(array):
            return array
        self._in_memory -= array.nbytes
        return array if self._in_memory >= 0 else _like(array, self._append(to_bytes(array))[1])

    def _append(self, data: Array) -> tuple[_File, Array]:
        try:
            with _lock:
                file = _files.get(self._token)
                if file is None or file.used + data.size > len(file):
                    kind = _OF_WEIGHTS if self is _weights else b"v"
                    file = _new_file(kind, max(_FILE_BYTES, mmap.PAGESIZE + data.size))
                    self._token = file.place.token
                offset, done = file.used, 0
                file.used += data.size + -data.size % mmap.PAGESIZE
            while done < data.size:
                done += os.pwrite(file.descriptor, data[done:].data, offset + done)
        except OSError as error:
            raise UsageError(
                f"Cannot keep the model's large arrays in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None
        return file, file.part(offset, data.size)


def release() -> None:
    """Lets the system take back the memory of all but weights. It is read again from its file."""
    with _lock:
        for file in list(_files.values()):
            if not file.place.token.startswith(_OF_WEIGHTS.hex()):
                file.madvise(mmap.MADV_DONTNEED)


class Arrays(dict[Key, Array]):
    """A table of arrays that holds only a few in memory, beside those that are being read."""

    def __init__(self, items: Iterable[tuple[Key, Array]] = ()) -> None:
        self._store = Store()
        self.update(items)

    def __setitem__(self, key: Key, array: Array) -> None:
        super().__setitem__(key, self._store.add(array))

    def __getitem__(self, key: Key) -> Array:
        if (array := super().__getitem__(key)).nbytes >= LEAST_BYTES:
            release()
        return array

    def update(self, items: Iterable[tuple[Key, Array]]) -> None:  # type: ignore[override]
        for key, array in items:
            self[key] = array


def _new_file(kind: bytes, size: int) -> _File:
    with tempfile.TemporaryFile(prefix="lockstep-", buffering=0) as opened:
        opened.write(kind + os.urandom(_TOKEN_BYTES))
        opened.truncate(size)
        descriptor = os.dup(opened.fileno())
    return _File.of(descriptor)


def _is_storable(array: Array) -> bool:
    return array.nbytes >= LEAST_BYTES and array.dtype.kind not in "OSU"


def _like(array: Array, data: Array) -> Array:
    return data.view(array.dtype).reshape(array.shape)


_weights = Store()


def weight(array: Array) -> Array:
    """A large weight's one copy: equal bytes are stored once. A small one is returned as it is."""
    if not _is_storable(array) or place_of(array):
        return array
    data = to_bytes(array)
    key = hashlib.sha256(b"%d " % data.size + data[:: data.size // 4096 | 1].tobytes()).digest()
    with _lock:
        for file in list(_files.values()):
            for offset in file.contents.get(key, ()):
                if same_bits(known := file.part(offset, data.size), data):
                    return _like(array, known)
        file, added = _weights._append(data)
        file.contents.setdefault(key, []).append(added.ctypes.data - file.address)
    return _like(array, added)


def weight_bytes() -> int:
    """Of all the weights that this process has stored, and still holds."""
    return sum(file.used for file in list(_files.values()) if file.contents)


def place_of(array: Array) -> Place | None:
    """It goes by the address, so it also knows a view, and an array that a framework hands back."""
    if _is_storable(array) and array.flags.c_contiguous:
        address = array.ctypes.data
        with _lock:
            for file in list(_files.values()):
                if 0 <= (offset := address - file.address) < len(file):
                    return file.place._replace(offset=offset)
    return None


def bytes_at(place: Place, size: int) -> Array:
    with _lock:
        if (file := _files.get(place.token)) is None:
            file = _File.of(os.open(place.path, os.O_RDONLY), place.path)
    if file.place.token != place.token:
        raise FileNotFoundError(f"{place.path} no longer holds the model's weights.")
    return file.part(place.offset, size)


def writable(array: Array) -> Array:
    """A copy. That of a stored array takes memory only for the pages that are written to."""
    if not (place := place_of(array)):
        return array.copy()
    wanted = range(place.offset, place.offset + array.nbytes)
    with _lock:
        file = _files[place.token]
        private = file.private() if file.private else None
        if private is None or any(
            own.start < wanted.stop and wanted.start < own.stop for own in private.given
        ):
            private = _Private(file.descriptor, 0, access=mmap.ACCESS_COPY)
            private.given, file.private = [], weakref.ref(private)
        private.given.append(wanted)
    return _like(array, np.frombuffer(private, np.uint8, array.nbytes, place.offset))


def _array_at(place: Place, size: int, dtype: str, shape: tuple[int, ...]) -> Array:
    return from_bytes(bytes_at(place, size), dtype, shape)


def pickle_into(file: IO[bytes], value: object) -> None:
    """For another process of this run. The stored arrays must live until it is loaded."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if type(item) is np.ndarray and (place := place_of(item)):
                place = place._replace(path=_files[place.token].origin)
                return _array_at, (place, item.nbytes, dtype_name(item.dtype), item.shape)
            return NotImplemented

    Pickler(file).dump(value)
