"""Converts PyTorch's ops for LiteRT, with litert-torch in an environment of its own.

litert-torch 0.10 needs an older LiteRT than Lockstep does. So only the converter runs there.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends import from_torch
from lockstep.backends.interface import Context, Executable, Program, StageError
from lockstep.backends.process import describe_exit, signal_name
from lockstep.outcome import Stage

REQUIREMENT = "litert-torch>=0.10,<0.11"

_SERVER = """
import json, os, runpy, sys, traceback

answers = os.fdopen(os.dup(1), "w", 1)
os.dup2(2, 1)
sys.modules["tensorflow"] = None
import litert_torch, torch

for line in sys.stdin:
    folder = json.loads(line)
    try:
        weights, inputs = torch.load(f"{folder}/tensors.pt", weights_only=True)
        model = runpy.run_path(f"{folder}/model.py")["Model"](weights).eval()
        with torch.no_grad():
            litert_torch.convert(model, inputs).export(f"{folder}/model.tflite")
        print(json.dumps(None), file=answers)
    except Exception as error:
        traceback.print_exc()
        while error.__cause__ and str(error.__cause__):
            error = error.__cause__
        print(json.dumps([type(error).__name__, " ".join(map(str, error.args))]), file=answers)
"""


def folder_in(cache_dir: Path) -> Path:
    """It uses the packages of the environment that set it up, so each of those has its own."""
    return cache_dir / "litert_torch" / hashlib.sha256(sys.prefix.encode()).hexdigest()[:16]


def python_in(cache_dir: Path) -> Path:
    return folder_in(cache_dir) / "bin" / "python"


class Converter:
    """Its process lives as long as the worker does, as it takes ten seconds to start."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._process: Any = None

    def _ask(self, folder: Path) -> Any:
        if not self._process or self._process.poll() is not None:
            command = [str(python_in(self._context.cache.root)), "-I", "-c", _SERVER]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        print(json.dumps(str(folder)), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        code = self._process.wait()
        summary = f"litert-torch {describe_exit(code)}."
        raise StageError(Stage.CRASH, summary, signal=signal_name(code))

    def convert(self, program: Program) -> bytes:
        """It takes `args_0`, ... and gives `output_0`, ..."""
        own = folder_in(self._context.cache.root)
        if not (own / "ready").exists():
            summary = "A PyTorch model needs litert-torch. Run: lockstep setup litert_torch"
            raise StageError(Stage.UNAVAILABLE, summary)
        callee = from_torch.callee_of(program)
        if any(own.dtype == "float64" for own in (*program.inputs, *program.outputs)):
            raise StageError(Stage.COMPILE, "litert-torch would make float64 into float32.")

        def convert() -> bytes:
            with tempfile.TemporaryDirectory(dir=self._context.scratch) as name:
                folder = Path(name)
                (folder / "model.py").write_text(callee.code[0], "utf-8")
                given = [*callee.module().buffers()], callee.examples()
                from_torch.import_torch().save(given, folder / "tensors.pt")
                if problem := self._ask(folder):
                    error = type(problem[0], (Exception,), {})(problem[1])
                    raise from_torch.refusal("litert-torch", error, callee)
                return (folder / "model.tflite").read_bytes()

        versions = sorted(path.name for path in own.glob("lib/*/site-packages/*.dist-info"))
        return from_torch.cached(self._context, callee, ["torch", versions], convert)


class Narrowed(Executable):
    """By default litert-torch makes int64 into int32, in a file's inputs and outputs too."""

    def __init__(self, file: Any, program: Program) -> None:
        self._file, self._outputs, self.converted = file, program.outputs, file.converted

    def _given(self, inputs: Sequence[Array]) -> list[Array]:
        found = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs]
        if not all(x is y or np.array_equal(x, y) for x, y in zip(found, inputs, strict=True)):
            raise StageError(
                Stage.RUN, "The file takes int32 for int64, and an input is too large."
            )
        return found

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return self._file.prepare(self._given(inputs))  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        pairs = list(zip(self._file.run(self._given(inputs)), self._outputs, strict=True))
        is_narrowed = any(x.dtype == np.int64 for x in inputs) or any(
            s.dtype == "int64" for _, s in pairs
        )
        self.notes = (*self._file.notes, *["the file has int32 in place of int64"] * is_narrowed)
        self.untested = self._file.untested
        return [
            x.astype(np.int64) if (x.dtype, own.dtype) == (np.int32, "int64") else x
            for x, own in pairs
        ]
