"""A real sshd on loopback, with keys that exist only for one run.

As a script, it runs the e2e suite through that server. For each built-in backend that takes a
launcher there is a variant named `ssh_NAME`:

    python tests/sshd.py --target_backends=ssh_iree_llvmcpu
    python tests/sshd.py conv_test.py --target_backends=ssh_tflite_arm64
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
AuthenticationMethods publickey
MaxStartups 100
PidFile none
StrictModes no
PermitUserRC no
DisableForwarding yes
UsePAM no
"""


@contextlib.contextmanager
def server(folder):
    """Gives the launcher that logs in to it."""
    for name in ("host_key", "key"):
        subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "config").write_text(_CONFIG.format(port=port, folder=folder))
    (folder / "hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    if os.getuid() == 0:  # As root it wants the folder that its service would make.
        os.makedirs("/run/sshd", exist_ok=True)
    log = folder / "log"
    process = subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", log])
    try:
        while not (log.exists() and "listening" in log.read_text()):
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        options = [
            "-oBatchMode=yes",
            f"-oUserKnownHostsFile={folder}/hosts",
            "-oIdentitiesOnly=yes",
        ]
        yield ["ssh", "-F/dev/null", *options, "-i", f"{folder}/key", f"-p{port}", "127.0.0.1"]
    finally:
        process.terminate()
        process.wait()


def main(arguments):
    from lockstep.backends import arm64
    from lockstep.settings import resolve

    pythons = dict.fromkeys(
        ["iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tflite", "onnxruntime"], sys.executable
    )
    emulated = arm64.folder_in(resolve().cache_dir) / "bin" / "python3"
    pythons |= dict.fromkeys(["iree_llvmcpu_arm64", "tflite_arm64"], emulated)
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as launcher:
        suite = shutil.copytree(Path(__file__).parents[1] / "e2e", Path(folder, "e2e"))
        for config in suite.rglob("lockstep.toml"):
            with config.open("a") as file:
                for base, python in pythons.items():
                    file.write(f'\n[backends.ssh_{base}]\nbase = "{base}"\n')
                    file.write(f"launcher = {json.dumps(launcher)}\n")
                    file.write(f"python = {json.dumps(str(python))}\n")
        command = [sys.executable, "-m", "lockstep", "test", *arguments]
        return subprocess.call([*command, f"--artifacts_dir={resolve().artifacts_dir}"], cwd=suite)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
