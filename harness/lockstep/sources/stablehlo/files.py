"""Takes StableHLO in: makes a whole program a function of one `XlaCallModule` op, and refuses a
module that nothing could run."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from packaging.version import Version
from tensorflow.core.framework import node_def_pb2

from lockstep import stablehlo
from lockstep.errors import UsageError
from lockstep.model import stablehlo_ops
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.saved_models import Opened
from lockstep.sources.tensorflow.stablehlo_ops import ModuleOp
from lockstep.model_source import start_of
from lockstep.sources.stablehlo import BYTECODE, Unreadable
from lockstep.textfile import read_text

MAX_BYTES = 900 << 20
"""As text a program takes twice the room of its bytecode, and a graph must stay below 2 GiB."""

_SUFFIXES = ".mlir", ".mlirbc", ".stablehlo"

_TENSORFLOWS_OWN = "shape_assertion", "tf."
"""Custom calls that TensorFlow removes before XLA sees them."""

_REFINES_ANY_SHAPES = 7
"""In later calling conventions, TensorFlow sets open dimensions only where JAX marked them."""


def is_program(path: Path) -> bool:
    is_named = path.suffix.lower() in _SUFFIXES
    return path.is_file() and (is_named or start_of(path).startswith(BYTECODE))


def read_program(path: Path) -> Opened:
    """Its `main`, or else each of its public functions."""
    if not stablehlo.is_installed():
        raise UsageError(f"{path} is a StableHLO program, which needs {stablehlo.INSTALL}")
    from lockstep.sources.stablehlo import modules

    if path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Make its weights arguments."
        )
    is_bytecode = start_of(path).startswith(BYTECODE)
    data = path.read_bytes() if is_bytecode else read_text(path, MAX_BYTES).encode()
    file = str(path.absolute())
    try:
        if is_bytecode and _crashes_reader(data):
            raise Unreadable("Its bytecode is damaged, and crashes MLIR's reader. Copy it again.")
        module = modules.read(data, file)
        if not (names := modules.entry_points(module)):
            raise Unreadable("It has no public function. Give it a func.func called main.")
        returning = [n for n in names if modules.returns_values(modules.functions_of(module)[n])]
        names = returning or names
        functions = {
            name: as_function(data, file, name, module if name == names[0] else None)
            for name in names
        }
    except Unreadable as error:
        raise UsageError(f"Cannot load {path}. {error}") from None
    return Opened(None, functions)


def _crashes_reader(data: bytes) -> bool:
    """MLIR trusts the bytecode that it reads, so another process tries it first."""
    code = "import sys; from lockstep.sources.stablehlo import modules as m"
    code += "; m.text_of(m.read(sys.stdin.buffer.read()), False)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], input=data, env=environment, capture_output=True, check=False
    )
    return done.returncode < 0


def as_function(
    data: bytes, file: str = "", entry: str = "main", parsed: Any = None, compiler_options: str = ""
) -> Any:
    """A concrete function of the program's flat arguments. `parsed` may be changed."""
    from lockstep.sources.stablehlo import modules

    module = modules.read(data, file) if parsed is None else parsed
    modules.refuse_other_dialects(module)
    arguments, results = modules.signature(module, entry)
    changes = ["its sharding annotations removed"] * modules.remove_sharding(module)
    if not results:
        raise Unreadable(f"@{entry} returns nothing, so there is nothing to compare.")
    if entry != "main" or not modules.is_public(modules.functions_of(module)[entry]):
        modules.make_main(module, entry)
        changes.append("@main made public" if entry == "main" else f"@{entry} renamed to @main")
    # TensorFlow has another MLIR than jaxlib, and only a portable artifact is the same in both.
    if changes or (data.startswith(BYTECODE) and not stablehlo.target_version(data)):
        data = modules.text_of(module).encode()
    node = node_def_pb2.NodeDef()
    stablehlo_ops.make_module_node(node, data, arguments, results)
    node.attr[stablehlo_ops.FILE].s = file.encode(errors="surrogateescape")
    node.attr[stablehlo_ops.CHANGES].s = ", and ".join(changes).encode()
    if compiler_options:
        node.attr[stablehlo_ops.COMPILER_OPTIONS].s = compiler_options.encode()
    if modules.is_dynamic(module):
        node.attr["version"].i = _REFINES_ANY_SHAPES

    def call(*inputs: Any) -> Sequence[Any] | Any:
        graph = tf.compat.v1.get_default_graph()
        outputs = graph.create_op(node.op, list(inputs), attrs=dict(node.attr)).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    # TensorFlow takes only plain names for arguments, so the program's are set afterwards.
    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in arguments]
    function = tf.function(call, autograph=False).get_concrete_function(*specs)
    function._arg_keywords = [spec.name for spec in arguments]
    function.lockstep_is_stablehlo = True
    return function


def is_whole_program(function: Any) -> bool:
    """Whether `as_function` made it."""
    return hasattr(function, "lockstep_is_stablehlo")


def refuse_unrunnable(graph: Graph) -> None:
    """Raises `UsageError` for a module that could give no reference result on any inputs."""
    for module in stablehlo_ops.modules_of(graph).values():
        try:
            _check_version(module.attrs["module"])
            if stablehlo.is_installed() and (module.is_open or _is_parsed(module)):
                _check_custom_calls(module)
        except Unreadable as error:
            raise UsageError(f"Cannot run the StableHLO of {graph.name}. {error}") from None


def _check_version(data: bytes) -> None:
    from tensorflow.compiler.mlir.stablehlo import stablehlo as in_tensorflow

    wanted, newest = stablehlo.target_version(data), in_tensorflow.get_current_version()
    if wanted and wanted > Version(newest):
        raise Unreadable(
            f"It is StableHLO {wanted}, and TensorFlow {tf.__version__} reads up to {newest}. "
            "Export it again with an older JAX, or for an older version of StableHLO."
        )


def _is_parsed(module: ModuleOp) -> bool:
    """False if only TensorFlow can parse it, whose StableHLO may be newer than jaxlib's."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo as in_tensorflow

    try:
        return module.contents.module is not None
    except Unreadable:
        with contextlib.suppress(ValueError):
            data = module.attrs["module"]
            if stablehlo.target_version(data):
                in_tensorflow.deserialize_portable_artifact_str(data)
                return False
        raise


def _check_custom_calls(op: ModuleOp) -> None:
    """Has XLA compile one call of each target. Open dimensions are 1 for that."""
    from lockstep.sources.stablehlo import assembly, modules, other_runners, program

    def calls_in(module: Any) -> dict[str, Any]:
        found = ((modules.call_target(inner), inner) for inner in modules.walk(module))
        return {
            name: call for name, call in found if name and not name.startswith(_TENSORFLOWS_OWN)
        }

    calls = calls_in(module := op.contents.module)
    if calls and op.contents.is_dynamic:
        try:
            specs = modules.signature(module)[0]
            shapes = [[1 if size is None else size for size in spec.shape or ()] for spec in specs]
            calls = calls_in(module := modules.with_shapes(module, op.arguments(shapes)))
        except (Unreadable, ValueError):
            return
    for name, call in calls.items():
        try:
            other_runners.compile_for_xla(assembly.custom_call_alone(call))
        except Unreadable as error:
            label, frames = f"{call.name} {name}", program.frames_of(call.location)
            raise Unreadable(stablehlo_ops.cannot_run(label, frames, error)) from None
