"""Downloads Debian's packages and unpacks them into a folder, with no root and no dpkg."""

import hashlib
import http.client
import io
import lzma
import re
import urllib.request
from collections.abc import Callable, Collection
from pathlib import Path

import arpy

from lockstep import archives
from lockstep.errors import UsageError

MIRROR = "https://deb.debian.org/debian"
RELEASE = "trixie"
GLIBC_MINOR = 41
"""That release has glibc 2.41."""

_MAX_BYTES = 256 << 20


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
    wanted: Callable[[str], object] = bool,
) -> None:
    """Unpacks these packages, and nothing that they depend on. `wanted` picks among their files."""
    progress(f"reading Debian's list of {architecture} packages")
    for name, entry in _index(mirror := mirror.rstrip("/"), architecture, names).items():
        progress(f"downloading {name}")
        data = _download(url := f"{mirror}/{entry['Filename']}")
        if hashlib.sha256(data).hexdigest() != entry["SHA256"]:
            raise UsageError(f"{url} does not have the checksum that Debian lists. Try again.")
        # A package is an `ar` archive, and its files are in a compressed tar file inside that.
        parts = arpy.Archive(fileobj=io.BytesIO(data))
        files = next(part for part in parts if part.header.name.startswith(b"data.tar"))
        archives.unpack(files.read(), root, wanted)
