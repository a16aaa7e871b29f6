"""The protocol between a test process and a worker: a JSON header, then raw arrays."""

import json
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, dtype_name, from_bytes, frozen, to_bytes

PROTOCOL_VERSION = 1

Message = dict[str, Any]

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


class Channel:
    """Raises `EOFError` or `OSError` when the peer is gone, and `TimeoutError` at the deadline."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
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
        header = json.dumps({**message, "arrays": layout}).encode()
        for data in [memoryview(_LENGTH.pack(len(header)) + header), *(b.data for b in buffers)]:
            self._arm()
            self.connection.sendall(data)

    def is_readable(self, seconds: float) -> bool:
        """Waits this long for a message to start, or for the peer to go."""
        watcher = select.poll()
        watcher.register(self.connection, select.POLLIN)
        return bool(watcher.poll(min(seconds, 1e6) * 1000))

    def receive(self) -> tuple[Message, list[Array]]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).tobytes())
        message = json.loads(self._read(length).tobytes())
        layout = message.pop("arrays")
        return message, [frozen(from_bytes(self._read(n), t, shape)) for t, shape, n in layout]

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
