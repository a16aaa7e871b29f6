"""Importing this moves a process, and its later children, to a network that has only loopback.

TensorFlow 2.22's cluster server listens on every interface, whatever address TF_CONFIG gives it,
and runs graphs for anyone who connects.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_FLAGS, _UP = 0x8914, 1


def _enter() -> None:
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    if libc.unshare(_NEW_NETWORK):
        # Anyone but root needs a user namespace too, and stays the same user in it.
        if libc.unshare(_NEW_NETWORK | _NEW_USER):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


try:
    _enter()
except OSError as error:
    sys.exit(
        f"This system allows no private network ({error.strerror}). Allow user namespaces, or, on "
        "a network that you trust, take private_network out of the test's settings."
    )
