"""Downloads Debian's packages and unpacks them into a folder, with no root and no dpkg."""

import hashlib
import http.client
import io
import lzma
import os
import re
import tarfile
import urllib.request
from collections.abc import Callable, Collection
from pathlib import Path

from lockstep.errors import UsageError

MIRROR = "https://deb.debian.org/debian"
RELEASE = "trixie"

_MAX_BYTES = 256 << 20
_AR_START, _AR_HEADER = len(b"!<arch>\n"), 60


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read(_MAX_BYTES))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UsageError(
            f"Cannot download {url}: {getattr(error, 'reason', error)}. Check the network, or name "
            "another of Debian's mirrors with --mirror."
        ) from None


def _index(mirror: str, architecture: str, names: Collection[str]) -> dict[str, dict[str, str]]:
    url = f"{mirror}/dists/{RELEASE}/main/binary-{architecture}/Packages.xz"
    try:
        stanzas = lzma.decompress(_download(url)).decode(errors="replace").split("\n\n")
    except lzma.LZMAError:
        stanzas = []
    own = (text for text in stanzas if text.partition("\n")[0].removeprefix("Package: ") in names)
    entries = [dict(re.findall(r"^(\w+): (.+)", text, re.MULTILINE)) for text in own]
    found = {e["Package"]: e for e in entries if e.keys() >= {"Filename", "SHA256"}}
    if missing := [name for name in names if name not in found]:
        raise UsageError(f"{url} does not list {missing[0]}. Name another mirror with --mirror.")
    return found


def install(
    mirror: str,
    architecture: str,
    names: Collection[str],
    root: Path,
    progress: Callable[[str], None],
    wanted: Callable[[str], object] = lambda path: True,
) -> None:
    """Unpacks these packages, and nothing that they depend on. `wanted` picks among their files."""
    progress(f"reading Debian's list of {architecture} packages")
    for name, entry in _index(mirror := mirror.rstrip("/"), architecture, names).items():
        progress(f"downloading {name}")
        data = _download(url := f"{mirror}/{entry['Filename']}")
        if hashlib.sha256(data).hexdigest() != entry["SHA256"]:
            raise UsageError(f"{url} does not have the checksum that Debian lists. Try again.")
        _unpack(data, root, wanted)


def _unpack(package: bytes, root: Path, wanted: Callable[[str], object]) -> None:
    """A package is an `ar` archive, whose last member is a tar file."""
    at = _AR_START
    while not package.startswith(b"data.tar", at):
        size = int(package[at + 48 : at + 58])
        at += _AR_HEADER + size + size % 2
    root.mkdir(parents=True, exist_ok=True)
    root = root.resolve()
    with tarfile.open(fileobj=io.BytesIO(package[at + _AR_HEADER :]), mode="r|*") as archive:
        for member in archive:
            path = root / member.name
            # For a link, where it leads. One that leaves the folder is for a real system.
            ends = path, path.parent / member.linkname
            is_inside = all(end.resolve().is_relative_to(root) for end in ends)
            if not (is_inside and wanted(member.name) and (member.isfile() or member.issym())):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif file := archive.extractfile(member):
                path.write_bytes(file.read())
                os.chmod(path, 0o755 if member.mode & 0o100 else 0o644)
