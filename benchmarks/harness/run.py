"""Times Lockstep beside IREE's own harness, on the same files and the same two cores.

Usage: pip install --no-deps iree-tools-tf && python benchmarks/harness/run.py
"""

import os
import shutil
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
REPEATS = 3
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
    files.write(folder / "unstated", "lockstep", tolerance="")
    theirs = files.write(folder / "theirs", "iree.tf.support")
    commands = {
        "import": [sys.executable, "-c", "import tensorflow"],
        "theirs": [sys.executable, folder / "theirs" / files.SMALL, BACKENDS],
        "ours": [sys.executable, folder / "ours" / files.SMALL, BACKENDS],
    }
    commands["runner"] = [*LOCKSTEP, folder / "ours" / files.SMALL]
    seconds(commands["import"])  # So that neither tool pays for reading TensorFlow from disk.

    def suite_round():
        times = [seconds(*([sys.executable, file, BACKENDS] for file in theirs))]
        for name in ("ours", "unstated"):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            times += [seconds([*LOCKSTEP, name]) for _ in ("empty cache", "warm cache")]
        return times

    suite, *own_suites = medians(suite_round() for _ in range(REPEATS))

    def file_round():
        times = [seconds(commands["import"]), seconds(commands["theirs"])]
        for name in ("ours", "runner"):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            times += [seconds(commands[name]) for _ in ("empty cache", "warm cache")]
        return times

    bare, their_file, *own_files = medians(file_round() for _ in range(REPEATS))
    rerun = statistics.median(list(watched(folder / "ours" / files.SMALL))[1:])
    names = [
        f"The suite, {tolerances}, {cache} cache"
        for tolerances in ("stated tolerances", "no tolerances")
        for cache in ("empty", "warm")
    ]
    rows = [(name, own, suite) for name, own in zip(names, own_suites, strict=True)]
    # IREE's harness has no watch mode. After a save, its user runs that one file again.
    rows.append(("One small file after a save, with `--watch`", rerun, their_file))
    ways = (
        f"{how}, {cache} cache"
        for how in ("python", "lockstep test")
        for cache in ("empty", "warm")
    )
    rows += [
        (f"One small file, {way}", own, their_file)
        for way, own in zip(ways, own_files, strict=True)
    ]
    print(
        f"{len(ours)} files\n\n| Measure | Lockstep | IREE's harness | Ratio |\n|---|---|---|---|"
    )
    for name, own, other in rows:
        print(f"| {name} | {own:.2f} s | {other:.1f} s | {other / own:.1f}x |")
    print(f"\nA bare `import tensorflow` takes {bare:.2f} s.")


def medians(rounds):
    return [statistics.median(column) for column in zip(*map(list, rounds), strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
