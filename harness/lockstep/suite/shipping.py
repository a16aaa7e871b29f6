"""Carries test files to a machine that shares no disk, and its bundles back."""

import contextlib
import io
import os
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from lockstep.errors import UsageError
from lockstep.settings import config_file
from lockstep.suite.jobs import Job
from lockstep.suite.survey import source_files

MAX_SHIPPED_BYTES = 512 << 20


def files_for(jobs: Sequence[Job], artifacts_dir: Path) -> list[Path]:
    """All that lies in or under each test's lockstep.toml's folder, or else its own folder."""
    roots, files = set(), set()
    for folder in {Path(job.file).parent for job in jobs}:
        config = config_file.find(folder)
        roots |= {folder, config.path.parent if config.path else folder}
        classes = ((v.factory or "").rpartition(":")[0] for v in config.variants.values())
        files |= {Path(os.path.abspath(name)) for name in classes if os.path.isfile(name)}
    size = 0
    for root in roots:
        for file in source_files(root):
            if file not in files and not file.is_relative_to(artifacts_dir / "failures"):
                files.add(file)
                if (size := size + file.stat().st_size) > MAX_SHIPPED_BYTES:
                    raise UsageError(
                        f"{root} holds more than the {MAX_SHIPPED_BYTES >> 20} MiB that can be "
                        "sent to workers. Move the tests and their lockstep.toml to a folder of "
                        "their own."
                    )
    return sorted(files)


def pack(files: Iterable[Path], base: Path) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1, dereference=True) as archive:
        for file in files:
            try:
                archive.add(file, str(file.relative_to(base)), recursive=False)
            except OSError as error:
                raise UsageError(f"Cannot read {file} to send it: {error.strerror}.") from None
    return data.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    """Takes plain files only, and none that would land outside the folder."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            name = Path(member.name)
            if member.isfile() and not name.is_absolute() and ".." not in name.parts:
                source, target = archive.extractfile(member), folder / name
                assert source
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(source.read())
                with contextlib.suppress(OSError):
                    target.chmod(member.mode & 0o755 | 0o600)
