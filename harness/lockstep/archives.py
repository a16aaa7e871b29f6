"""Tar archives: those that carry files to a job and back, and the one in a Debian package."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError

if sys.version_info >= (3, 14):
    import tarfile
else:  # It reads zstd, and has the filters that Python 3.11.3 and earlier lack.
    from backports.zstd import tarfile


def pack(files: Iterable[Path], base: Path) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1, dereference=True) as archive:
        for file in files:
            try:
                archive.add(file, str(file.relative_to(base)), recursive=False)
            except OSError as error:
                raise UsageError(f"Cannot read {file} to send it: {error.strerror}.") from None
    return data.getvalue()


def unpack(data: bytes, folder: Path, wanted: Callable[[str], object] = bool) -> None:
    """`wanted` picks members by name. A path or a link that leaves the folder is left out."""

    def keep(member: Any, destination: Any) -> Any:
        with contextlib.suppress(tarfile.FilterError):
            return tarfile.data_filter(member, destination) if wanted(member.name) else None

    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extractall(folder, filter=keep)
