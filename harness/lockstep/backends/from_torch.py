"""What the backends that convert a PyTorch module share, and the conversion to ONNX."""

import hashlib
import importlib
import importlib.metadata
import re
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lockstep.arrays import to_bytes
from lockstep.backends.interface import Context, Program, StageError
from lockstep.errors import chained, first_line
from lockstep.outcome import Stage

TORCH_EXPORT, TORCH_OPS = "torch export", "torch ops"
"""As in `lockstep.ir.program`, which is not sent to a device."""

_CACHED_BYTES = 64 << 20


def import_package(name: str, install: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        summary = f"{name} does not load ({first_line(error)}). Run: pip install {install}"
        raise StageError(Stage.UNAVAILABLE, summary) from None


def import_torch() -> Any:
    import_package("cloudpickle", "torch cloudpickle")
    import_package("torch._dynamo", "torch cloudpickle")
    return importlib.import_module("torch")


def callee_of(program: Program) -> Any:
    """For a program in one of PyTorch's forms: a `lockstep.sources.pytorch.program.Callee`."""
    import_torch()
    from lockstep.sources.pytorch.graphs import Unsupported
    from lockstep.sources.pytorch.program import Callee

    assert program.folder
    try:
        return Callee.handed(program.folder)
    except Unsupported as error:
        summary = f"{error} Define a custom op in a module that a worker can import."
        raise StageError(Stage.UNAVAILABLE, summary) from None


def refusal(
    tool: str, error: BaseException, callee: Any, stage: Stage = Stage.COMPILE
) -> StageError:
    """It names the first of the program's ops that the error or its causes mention."""
    from lockstep.sources.pytorch.program import cause_of

    text = "\n".join(str(own)[:4000] for own in reversed(list(chained(error))))
    ops = {
        op.short_name: op for op in reversed([*callee.program.ops()]) if hasattr(op, "short_name")
    }
    mentioned = (name.removesuffix("_copy") for name in re.findall(r"aten(?:\.|::)(\w+)", text))
    op = next((ops[name].name for name in mentioned if name in ops), None)
    log = "".join(traceback.format_exception(error))
    return StageError(stage, f"{tool} cannot convert it. {cause_of(error)}", log, op=op)


def _is_cached(callee: Any) -> bool:
    """A file that is made from the user's own code is not: any import may change that."""
    return not callee.is_users and sum(value.nbytes for value in callee.values) <= _CACHED_BYTES


def cached(
    context: Context, callee: Any, key: Sequence[Any], convert: Callable[[], bytes]
) -> bytes:
    if not _is_cached(callee):
        return convert()
    digest = hashlib.sha256(callee.code[0].encode())
    for at, value in enumerate(callee.values):
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(b"" if at in callee.fed else to_bytes(value).data)
    versions = [importlib.metadata.version(name) for name in ("torch", key[0])]
    return context.cache.program(
        [*key, versions, digest.hexdigest(), repr(callee.open_axes)], convert
    )


def to_onnx(
    program: Program, context: Context, optimize: bool = True, opset: int | None = None
) -> str:
    """The path of what `torch.onnx.export` makes. It takes `input_0`, ... and gives the outputs."""
    callee, torch = callee_of(program), import_torch()
    import_package("onnxscript", "onnxscript")
    path = Path(tempfile.mkdtemp(dir=context.scratch)) / "model.onnx"

    def convert(is_whole: bool) -> Path:
        try:
            with callee.modes():
                made = torch.onnx.export(
                    callee.module(),
                    callee.examples(),
                    dynamo=True,
                    dynamic_shapes=callee.open_axes,
                    opset_version=opset,
                    optimize=optimize,
                    verbose=False,
                    input_names=[f"input_{at}" for at in range(len(program.inputs))],
                    output_names=[f"output_{at}" for at in range(len(program.outputs))],
                )
            made.save(path, external_data=not is_whole)
        except Exception as error:  # It raises its own errors, and those of each op's translation.
            raise refusal("torch.onnx.export", error, callee) from None
        return path

    if not _is_cached(callee):
        return str(convert(sum(value.nbytes for value in callee.values) <= _CACHED_BYTES))
    key = ["onnxscript", optimize, opset]
    path.write_bytes(cached(context, callee, key, lambda: convert(True).read_bytes()))
    return str(path)
