"""A launcher that passes bytes to and from another, counts them, and can damage the link.

    relay.py FOLDER COMMAND...

It appends the size of each piece that it sends to FOLDER/sent. FOLDER/fault, if there is one, holds
`KIND DIRECTION BYTES`: the fault comes after that many more bytes, and only once.
"""

import contextlib
import os
import select
import subprocess
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
child = subprocess.Popen(sys.argv[2:], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
routes = {0: ("up", child.stdin.fileno()), child.stdout.fileno(): ("down", 1)}
fault, passed = folder / "fault", 0
with (folder / "sent").open("a", buffering=1) as log:
    while True:
        for source in select.select(routes, [], [])[0]:
            (direction, target), data = routes[source], os.read(source, 1 << 16)
            if not data:
                sys.exit(child.wait() if direction == "down" else 0)
            kind, wanted, after = fault.read_text().split() if fault.exists() else ("", "", 0)
            passed += len(data) * (direction == wanted)
            if direction == wanted and passed > int(after):
                fault.unlink()
                if kind == "cut":
                    child.kill()
                    sys.exit("Connection reset by peer")
                if kind == "freeze":
                    time.sleep(600)
                flipped = data[:-1] + bytes([data[-1] ^ 1])
                data = flipped if kind == "flip" else b"Broadcast message from root\n" + data
            log.write(f"{len(data)}\n" * (direction == "up"))
            with contextlib.suppress(BrokenPipeError):  # The command's own exit status follows.
                while data:
                    data = data[os.write(target, data) :]
