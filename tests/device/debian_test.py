"""Unpacking Debian's packages, from a mirror that is a folder."""

import hashlib
import lzma
import os
import shutil
import subprocess

import pytest

from lockstep.device import debian


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="There is no dpkg-deb to build a package.")
@pytest.mark.parametrize("compression", ["xz", "zstd"])
def test_a_package_is_unpacked_without_the_links_that_leave_it(tmp_path, compression):
    source, root = tmp_path / "source", tmp_path / "root"
    (source / "DEBIAN").mkdir(parents=True)
    (source / "DEBIAN" / "control").write_text("Package: tool\nVersion: 1\nArchitecture: all\n")
    for name in ("tool", "unwanted"):
        (source / name).write_text("#!/bin/sh\n")
        (source / name).chmod(0o755)
    (source / "alias").symlink_to("tool")
    (source / "outside").symlink_to(tmp_path)
    package = tmp_path / "tool.deb"
    subprocess.run(["dpkg-deb", f"-Z{compression}", "-b", source, package], check=True)
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    (index := tmp_path / "dists" / debian.RELEASE / "main" / "binary-all").mkdir(parents=True)
    entry = f"Package: tool\nFilename: tool.deb\nSHA256: {digest}\n"
    (index / "Packages.xz").write_bytes(lzma.compress(entry.encode()))
    debian.install(tmp_path.as_uri(), "all", ["tool"], root, print, "./unwanted".__ne__)
    assert sorted(os.listdir(root)) == ["alias", "tool"]
    assert (root / "alias").read_text() == "#!/bin/sh\n" and os.access(root / "tool", os.X_OK)
