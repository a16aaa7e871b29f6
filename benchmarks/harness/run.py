"""Times Lockstep beside IREE's own harness, on the same files and the same two cores.

Usage: pip install --no-deps iree-tools-tf && python benchmarks/harness/run.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import files

BACKENDS = "--target_backends=tf,iree_llvmcpu"
CORES = 2
REPEATS = 5
LOCKSTEP = [sys.executable, "-m", "lockstep", "test", BACKENDS, f"--jobs={CORES}"]


def seconds(*commands):
    """Runs them, as many at once as there are cores. Every one must pass."""

    def run(command):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")

    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(run, commands))
    return time.perf_counter() - started


def watched(file):
    """From saving the file to the end of its report, for each of several saves."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*LOCKSTEP, "--watch", file], **pipes) as process:
        try:
            for _ in range(REPEATS + 1):
                started, report = time.perf_counter(), ""
                while not (line := process.stdout.readline()).startswith("Watching"):
                    assert line, report
                    report += line
                assert "1 passed." in report, report
                yield time.perf_counter() - started
                file.write_text(f"{file.read_text()}# Saved again.\n")
        finally:
            process.terminate()


def main(folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.chdir(folder)
    os.environ.update(LOCKSTEP_CACHE_DIR=str(folder / "cache"), TMPDIR=str(folder))
    ours = files.write(folder / "ours", "lockstep")
    theirs = files.write(folder / "theirs", "iree.tf.support")
    commands = {
        "import": [sys.executable, "-c", "import tensorflow"],
        "theirs": [sys.executable, folder / "theirs" / files.SMALL, BACKENDS],
        "ours": [sys.executable, folder / "ours" / files.SMALL, BACKENDS],
    }
    seconds(commands["import"])  # So that neither tool pays for reading TensorFlow from disk.
    suite = seconds(*([sys.executable, file, BACKENDS] for file in theirs))
    cold, warm = (seconds([*LOCKSTEP, "ours"]) for _ in range(2))
    rounds = [[seconds(command) for command in commands.values()] for _ in range(REPEATS)]
    bare, their_file, our_file = map(statistics.median, zip(*rounds, strict=True))
    rerun = statistics.median(list(watched(folder / "ours" / files.SMALL))[1:])
    print(f"{len(ours)} files\n\n| Measure | Lockstep | Against | Ratio |\n|---|---|---|---|")
    for name, own, other in (
        ("The suite, empty cache", cold, suite),
        ("The suite, warm cache", warm, suite),
        ("One small file, rerun by `--watch`", rerun, their_file),
    ):
        print(
            f"| {name} | {own:.2f} s | IREE's harness, {other:.1f} s | {other / own:.1f}x faster |"
        )
    print(
        f"| One small file from a cold process, warm cache | {our_file:.2f} s "
        f"| `import tensorflow`, {bare:.2f} s | {our_file / bare:.2f}x |"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
