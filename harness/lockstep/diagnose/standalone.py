"""Writes a slice as a Lockstep test that needs nothing from the original model."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dtype_name, to_bytes
from lockstep.diagnose.probes import Probe
from lockstep.execution.call import slot_values
from lockstep.model import saving
from lockstep.model.graph import MAIN
from lockstep.model.interpreter import Op

MAX_INLINE_VALUES = 64

_TEMPLATE = '''"""A reduced failure. Run it with: python reduced_test.py"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy import inf, nan

from lockstep import tf_test_utils

HERE = Path(__file__).parent


{module}


@tf_test_utils.compile_modules(backends={backends!r}, reduced=Reduced)
class ReducedTest(tf_test_utils.SavedModelTestCase):
    def test_reduced(self):
{inputs}        self.modules.reduced.all.f({names}).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
'''

_LOADED = """class Reduced(tf.Module):
    def __init__(self):
        self.saved = tf.saved_model.load(str(HERE / "saved_model"))

    @tf.function
    def f(self, *inputs):
        return self.saved.call(*inputs)"""


def write_test(folder: Path, probe: Probe, backend: str, embeds_weights: bool) -> None:
    """Plain ops are written as code. Loops, branches and variables go in a SavedModel."""
    graph = probe.piece.graph
    values = slot_values(graph, probe.piece.args, probe.piece.state)
    kinds = ("argument",) if embeds_weights else ("argument", "constant")
    fed = [index for index, slot in enumerate(graph.slots) if slot.kind in kinds]
    writer = _Writer(folder)
    sources = {i: writer.array(v) for i, v in enumerate(values) if v is not None and i in fed}
    if len(graph.functions) > 1 or graph.written or len(fed) < len(values):
        saving.save(graph, values, fed, graph.written, folder / "saved_model")
        module = _LOADED
    else:
        module = writer.module(graph.main)
    text = _TEMPLATE.format(
        module=module,
        backends=[backend],
        inputs="".join(f"        x{index} = {source}\n" for index, source in sources.items()),
        names=", ".join(f"x{index}" for index in sources),
    )
    (folder / "reduced_test.py").write_text(text, "utf-8")


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, 0

    def array(self, value: Array) -> str:
        dtype = f"tf.{dtype_name(value.dtype)}.as_numpy_dtype"
        if value.dtype.kind in "fiub":
            dtype = f"np.{value.dtype.name}"
        if value.dtype.kind == "O" or (
            value.size <= MAX_INLINE_VALUES and value.dtype.kind in "fiub"
        ):
            shape = "" if value.size else f".reshape({value.shape})"
            return f"np.array({value.tolist()!r}, {dtype}){shape}"
        self._files += 1
        name = f"values_{self._files}.npy"
        np.save(self._folder / name, to_bytes(value))
        return f'np.load(HERE / "{name}").view({dtype}).reshape({value.shape})'

    def module(self, function: Any) -> str:
        names = {arg.name: f"x{index}" for index, arg in enumerate(function.signature.input_arg)}
        header = f"    def f({', '.join(['self', *names.values()])}):"
        body: list[str] = []
        for node in function.node_def:
            op, inputs = Op.of(MAIN, node), [names[name] for name in node.input]
            if node.op == "Identity":
                names[f"{node.name}:output:0"] = inputs[0]
                continue
            result = f"t{len(body)}"
            if node.op == "Const":
                call = f"tf.constant({self.array(tf.make_ndarray(op.attrs['value']))})"
            else:
                call = f"tf.raw_ops.{node.op}({_arguments(op, inputs)})"
            single = len(op.output_types) == 1 and not op.returns_list
            body.append(f"        {result} = {call if single else f'tf.nest.flatten({call})'}")
            for output, start in op.output_starts.items():
                for index in range(start, len(op.output_types)):
                    names[f"{node.name}:{output}:{index - start}"] = (
                        result if single else f"{result}[{index}]"
                    )
        results = ", ".join(names[function.ret[arg.name]] for arg in function.signature.output_arg)
        lines = ["class Reduced(tf.Module):", "    @tf.function", header, *body]
        return "\n".join([*lines, f"        return {results}"])


def _arguments(op: Op, inputs: list[str]) -> str:
    """`tf.raw_ops` takes an op's inputs in order, then the attributes that they do not imply."""
    parameters = list(inspect.signature(getattr(tf.raw_ops, op.type)).parameters)
    remaining, given = iter(inputs), {}
    for parameter, count in zip(parameters, op.input_groups, strict=False):
        group = [next(remaining) for _ in range(1 if count is None else count)]
        given[parameter] = group[0] if count is None else f"[{', '.join(group)}]"
    for parameter in parameters[len(given) :]:
        if parameter in op.attrs:
            given[parameter] = repr(op.attrs[parameter])
    return ", ".join(
        f"{parameter}={source}"
        for parameter, source in {**given, "name": repr(op.node.name)}.items()
    )
