import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lockstep.backends import arm64 as arm64_backends
from lockstep.backends import client
from lockstep.settings import resolve

HERE = Path(__file__).parent


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def ssh(tmp_path_factory):
    sshd = runpy.run_path(HERE.parent / "sshd.py")
    if not sshd["SSHD"]:
        missing("There is no sshd. Run: sudo apt-get install openssh-server")
    with sshd["server"](tmp_path_factory.mktemp("sshd")) as launcher:
        yield launcher


@pytest.fixture
def arm64():
    folder = arm64_backends.folder_in(resolve().cache_dir)
    if not folder.exists():
        missing(arm64_backends.SETUP)
    return folder


@pytest.fixture(scope="session")
def delegate(tmp_path_factory):
    library = tmp_path_factory.mktemp("delegate") / "libadd.so"
    try:
        subprocess.run(["cc", "-shared", "-fPIC", HERE / "delegate.c", "-o", library], check=True)
    except FileNotFoundError:
        missing("There is no C compiler. Run: sudo apt-get install gcc")
    return str(library)


class Board:
    """A variant named `board`, whose link goes through relay.py."""

    def __init__(self, folder):
        self.folder, self._counted = folder, 0
        self.home = folder / "home"
        self.home.mkdir()

    def configure(self, base="iree_llvmcpu", via=(), **options):
        """The device gets a home and a temporary folder, which also mark its processes."""
        place = ["env", f"HOME={self.home}", f"TMPDIR={self.home}"]
        launcher = [sys.executable, str(HERE / "relay.py"), str(self.folder), *via, *place]
        table = {"launcher": launcher, "python": sys.executable, **options}
        table |= {} if "class" in options else {"base": base}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        (self.folder / "lockstep.toml").write_text("[backends.board]\n" + "".join(lines))

    @property
    def spec(self):
        from lockstep.backends import registry

        return registry.spec_of("board", resolve({}, self.folder))

    def plant(self, kind, direction, after=0):
        (self.folder / "fault").write_text(f"{kind} {direction} {after}")

    def sent(self):
        """The bytes since the last time."""
        before, self._counted = self._counted, sum(map(int, (self.folder / "sent").open()))
        return self._counted - before

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        alive = (p for p in found if p.info["status"] != psutil.STATUS_ZOMBIE)
        own = (p for p in alive if (p.info["environ"] or {}).get("HOME") == str(self.home))
        return sorted(own, key=lambda process: process.pid)

    def assert_nothing_is_left(self):
        psutil.wait_procs(self.processes(), timeout=10)
        assert self.processes() == []
        assert list(self.home.iterdir()) == []


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lockstep.settings._START", tmp_path)
    yield Board(tmp_path)
    for spec, own in list(client._clients.items()):
        if str(tmp_path) in repr(spec):
            own.stop()
