"""The protocol between a test process and a worker: a JSON header, then raw arrays."""

import json
import math
import re
import select
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep import store
from lockstep.arrays import Array, dtype_name, dtype_named, from_bytes, frozen, to_bytes

PROTOCOL_VERSION = 1

Message = dict[str, Any]

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
DTYPE = re.compile(r"string|bool|u?int(4|8|16|32|64)|b?float(16|32|64|8_\w+)|complex(64|128)")


class InvalidMessage(Exception):
    """The peer sent something that the protocol or the limits do not allow."""


@dataclass(frozen=True)
class Limits:
    """The size of one message from a peer that is not trusted."""

    header_bytes: int
    array_bytes: int


class Channel:
    """Raises `EOFError` or `OSError` when the peer is gone, and `TimeoutError` at the deadline."""

    def __init__(
        self, connection: Any, limits: Limits | None = None, is_local: bool = False
    ) -> None:
        """`connection` is a socket, or has its `sendall` and `recv_into`.

        A peer that `is_local` is sent only the place of a stored array, which it then maps.
        """
        self.connection, self._limits, self._is_local = connection, limits, is_local
        self.deadline: float | None = None

    def _arm(self) -> None:
        if self.deadline is not None:
            self.connection.settimeout(min(max(self.deadline - time.monotonic(), 1e-3), 1e8))

    def send(self, message: Message, arrays: Sequence[Array] = ()) -> None:
        buffers = [to_bytes(array) for array in arrays]
        layout = [
            [dtype_name(array.dtype), array.shape, buffer.size]
            for array, buffer in zip(arrays, buffers, strict=True)
        ]
        places = [store.place_of(array) if self._is_local else None for array in arrays]
        layout = [[*own, at] if at else own for own, at in zip(layout, places, strict=True)]
        header = json.dumps({**message, "arrays": layout}).encode()
        sent = (buffer.data for buffer, at in zip(buffers, places, strict=True) if not at)
        for data in [memoryview(_LENGTH.pack(len(header)) + header), *sent]:
            self._arm()
            self.connection.sendall(data)

    def is_readable(self, seconds: float) -> bool:
        """Waits this long for a message to start, or for the peer to go."""
        watcher = select.poll()
        watcher.register(self.connection, select.POLLIN)
        return bool(watcher.poll(min(seconds, 1e6) * 1000))

    def receive(self) -> tuple[Message, list[Array]]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).tobytes())
        if self._limits:
            return self._receive_checked(length, self._limits)
        message = json.loads(self._read(length).tobytes())
        return message, [self._array(*entry) for entry in message.pop("arrays")]

    def _array(self, dtype: str, shape: list[int], size: int, place: Any = None) -> Array:
        data = store.bytes_at(store.Place(*place), size) if place else self._read(size)
        return frozen(from_bytes(data, dtype, shape))

    def _receive_checked(self, length: int, limits: Limits) -> tuple[Message, list[Array]]:
        if length > limits.header_bytes:
            raise InvalidMessage(f"its text is over the limit of {limits.header_bytes >> 20} MiB")
        try:
            message = json.loads(self._read(length).tobytes())
            layout = message.pop("arrays")
            if not all(_is_whole(*entry) for entry in layout):
                raise InvalidMessage("an array's type, shape and size do not fit together")
            if sum(size for _, _, size in layout) > limits.array_bytes:
                raise InvalidMessage(f"its arrays are over {limits.array_bytes >> 30} GiB")
            return message, [self._array(t, shape, n) for t, shape, n in layout]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, MemoryError):
            raise InvalidMessage("it cannot be read") from None

    def _read(self, size: int) -> Array:
        # Aligned, so that TensorFlow can use the memory without a copy.
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        data = block[start : start + size]
        view, filled = data.data, 0
        while filled < size:
            self._arm()
            count = self.connection.recv_into(view[filled:])
            if not count:
                raise EOFError
            filled += count
        return data


def _is_whole(dtype: str, shape: list[int], size: int) -> bool:
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, size)):
        return False
    if dtype == "string":
        return size >= 8 * math.prod(shape)
    return bool(DTYPE.fullmatch(dtype)) and size == math.prod(shape) * dtype_named(dtype).itemsize
