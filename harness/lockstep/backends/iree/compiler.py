"""Runs `iree-compile`, and turns its failures into something to act on."""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lockstep.backends.cache import Tool, host_cpu, named_files
from lockstep.backends.interface import Context, Program, StageError
from lockstep.backends.process import describe_exit, signal_name
from lockstep.errors import first_line
from lockstep.outcome import Stage

INPUT = "input.mlir"
REPRODUCER = "reproducer.mlir"

# These flags are given for their side effects, which a cache hit would skip.
_WRITES_FILES = re.compile(r"-dump-|-print-|-statistics|-timing|-keep-")
# Variables that the compiler reads.
_ENVIRONMENT = ("IREE_", "LLVM_", "MLIR_")


def installed(tool: str) -> Path | None:
    """The wheel's native binary. Its script on PATH would start another Python first."""
    name, inside = (
        ("iree._runtime_libs", "") if "-run-" in tool else ("iree.compiler", "_mlir_libs")
    )
    try:
        package = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        package = None
    for folder in (package and package.submodule_search_locations) or ():
        if (path := Path(folder, inside, tool)).is_file():
            return path
    return Path(found) if (found := shutil.which(tool)) else None


class Compiler:
    pauses_worker = False
    """Whether to stop this process while the compiler runs, as it has threads in a busy loop."""

    def __init__(self, wanted: str | None, context: Context) -> None:
        found = shutil.which(wanted) if wanted else installed("iree-compile")
        if not found:
            raise StageError(
                Stage.UNAVAILABLE,
                f"{wanted} is not an executable file. Point --iree_compile at an iree-compile."
                if wanted
                else "IREE's compiler is not installed. Run: pip install iree-base-compiler",
            )
        self.path = Path(found).absolute()
        self._context = context
        self._tool = Tool(self.path, context.cache)

    @property
    def version(self) -> str:
        found = re.search(r"compiler version (\S+)", self._tool.version_text)
        return found[1] if found else "unknown"

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(self._tool.identity()).encode()).hexdigest()

    def ask(self, source: str, flags: Sequence[str]) -> str:
        """What the compiler prints for a small module. Empty, and not cached, if it refuses."""

        def run() -> str:
            command = [str(self.path), "-", *flags]
            return subprocess.run(
                command, input=source, capture_output=True, text=True, check=True
            ).stdout

        try:
            return self._context.cache.fact(["answer", self._tool.identity(), source, flags], run)
        except subprocess.CalledProcessError as error:
            if crash := _crash(error.returncode):
                raise StageError(Stage.CRASH, crash[0], error.stderr, signal=crash[1]) from None
            return ""

    def compile(self, program: Program, flags: Sequence[str]) -> bytes:
        if any(_WRITES_FILES.search(flag.partition("=")[0]) for flag in flags):
            return self._build(program, flags)
        cache = self._context.cache
        key = {
            "program": program.fingerprint,
            "flags": flags,
            "files": named_files(flags, cache),
            "cpu": host_cpu(),
            "compiler": self._tool.identity(),
            "environment": {
                name: value
                for name, value in os.environ.items()
                if name.startswith(_ENVIRONMENT) and name != "IREE_TEST_BACKENDS"
            },
        }
        return cache.program(key, lambda: self._build(program, flags))

    def _build(self, program: Program, flags: Sequence[str]) -> bytes:
        folder = Path(tempfile.mkdtemp(prefix="compile-", dir=self._context.scratch))
        with (folder / INPUT).open("w") as file:
            program.write_stablehlo(file)
        output = folder / "module.vmfb"
        command: list[str | Path] = [self.path, folder / INPUT, *flags, "-o", output]
        code, log = _run(command, paused=self.pauses_worker)
        if code == 0 and output.exists():
            binary = output.read_bytes()
            shutil.rmtree(folder)
            return binary
        output.unlink(missing_ok=True)
        reproduce = None
        if program.explain:
            reproduce, log = self._reproducer(folder, flags) or (None, log)
        log = log.replace(f"{folder}{os.sep}", "")
        refusal = _first_error(log) or f"iree-compile {describe_exit(code)}.", ""
        summary, signal = _crash(code) or refusal
        again = shlex.join([str(self.path), INPUT, *flags, "-o", output.name])
        (folder / "compile.sh").write_text(f"#!/bin/sh\n{again}\n")
        raise StageError(
            Stage.CRASH if signal else Stage.COMPILE,
            summary,
            log,
            op=_op_name(log, program.template),
            evidence=folder,
            reproduce=reproduce or ["sh", "compile.sh"],
            signal=signal,
        )

    def _reproducer(self, folder: Path, flags: Sequence[str]) -> tuple[list[str], str] | None:
        """Has MLIR write a reproducer, and returns its command only if that shows the same error.

        IREE's pipelines do not all survive being printed and parsed, so the reproducer of the
        failing pass alone is tried first. Its log comes back too, as threads change the order of
        the errors.
        """
        beside = self.path.with_name("iree-opt")
        opt = beside if beside.is_file() else installed("iree-opt")
        local = ["--mlir-pass-pipeline-local-reproducer", "--mlir-disable-threading"]
        for mode in (local, []) if opt else ():
            write = f"--mlir-pass-pipeline-crash-reproducer={folder / REPRODUCER}"
            _, log = _run([self.path, folder / INPUT, *flags, write, *mode, "-o", os.devnull])
            if not (folder / REPRODUCER).exists():
                return None
            command = [str(opt), REPRODUCER, "--run-reproducer"]
            code, replayed = _run([*command, "-o", os.devnull], folder)
            crashed = "A signal was caught" in log or not _first_error(log)
            if code < 0 if crashed else code and _gist(_first_error(log)) in _gist(replayed, None):
                return command, log
        return None


_WHILE_PAUSED = 'kill -STOP $PPID; "$@"; code=$?; kill -CONT $PPID; exit $code'


def _run(
    command: Sequence[str | Path], folder: Path | None = None, paused: bool = False
) -> tuple[int, str]:
    shell = ["/bin/sh", "-c", _WHILE_PAUSED, "lockstep"] * paused
    with tempfile.TemporaryFile() as log:  # A paused process could not empty a pipe.
        code = subprocess.call([*shell, *command], cwd=folder, stdout=log, stderr=log)
        log.seek(0)
        return code, log.read().decode(errors="replace")


def _crash(code: int) -> tuple[str, str] | None:
    """A summary and the signal's name, if this exit code means that the compiler died of one."""
    # A wrapper script reports its child's signal as a shell does, or as Python does.
    code = code if code < 0 else 128 - code if 128 < code < 160 else code - 256 * (code > 224)
    return (f"iree-compile {describe_exit(code)}.", signal_name(code)) if code < 0 else None


def _first_error(log: str) -> str:
    found = re.search(r"(?:error: |LLVM ERROR: |(?=Unknown command line)|(?=for the --))(.+)", log)
    return first_line(re.sub(r"^loc\(.*?\): ", "", found[1])) if found else ""


def _gist(error: str, length: int | None = 80) -> str:
    """An error without the numbers of its SSA values."""
    return re.sub(r"%\w+", "%", error)[:length]


def _op_name(log: str, template: str) -> str | None:
    """The TensorFlow op in the location of the first error, or else of a note about it."""
    names = set(re.findall(r'^#loc\d* = loc\("([^"]+)"\)', template, re.MULTILINE))
    for line in log.splitlines():
        if not re.search(r"\b(error|note): ", line):
            continue
        for name in re.findall(r'"([^"]+)"', line[:4000]):
            if name in names and not name.startswith("XLA_"):
                return str(name)
        if position := re.match(rf"{INPUT}:(\d+):", line):
            source = template.splitlines()[int(position[1]) - 1 : int(position[1])]
            alias = re.search(r"loc\((#loc\d+)\)$", "".join(source))
            while alias:
                defined = re.search(rf"^{alias[1]} = (.*)$", template, re.MULTILINE)
                if named := defined and re.search(r'"([^"]+)"', defined[1]):
                    return named[1]
                alias = re.search(r"(#loc\d+)", defined[1]) if defined else None
    return None
