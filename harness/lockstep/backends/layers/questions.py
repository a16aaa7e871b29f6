"""The questions that a session can ask about a file, and the worker's answers."""

from collections.abc import Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import Executable, StageError
from lockstep.backends.layers import measuring, scheme_noise, ties
from lockstep.backends.layers.file_graph import FileGraph, FileOp, Key
from lockstep.backends.layers.matching import ReferenceValue
from lockstep.backends.layers.onnx_scales import MOVES_VALUES
from lockstep.backends.litert import LiteRtExecutable
from lockstep.backends.onnx_runtime import OnnxExecutable
from lockstep.backends.wire import Message
from lockstep.outcome import Stage

_KEEP_INDICES = "CAST", "RESHAPE", "IDENTITY", "EXPAND_DIMS", "UNSQUEEZE"
_WRAP_INDICES = "ADD", "MUL", "SELECT", "SELECT_V2", "WHERE"

_NORMALISE = "Add", "Sub", "Mul", "Div"

_IGNORE_VALUES = "SHAPE", "SIZE", "RANK", "ZEROS_LIKE"


def graph_of(executable: Executable) -> FileGraph:
    if isinstance(executable, LiteRtExecutable):
        from lockstep.backends.layers.litert_ops import LiteRtGraph

        return LiteRtGraph(executable)
    if isinstance(executable, OnnxExecutable):
        from lockstep.backends.layers.onnx_ops import OnnxGraph

        return OnnxGraph(executable)
    raise StageError(Stage.RUN, "Only a .tflite or an .onnx file can be opened layer by layer.")


def answer(
    executable: Executable, inputs: Sequence[Array], request: Message, arrays: Sequence[Array]
) -> tuple[Message, Sequence[Array]]:
    executable, question = executable.current_file(inputs), request["question"]
    if question == "contents" and isinstance(executable, LiteRtExecutable):
        facts = {"int8_share": executable.contents.int8_share, "denylist": executable.denylist}
        return facts, [np.frombuffer(executable.model, np.uint8)]
    file = graph_of(executable)
    if question == "noise":
        samples = [arrays[n : n + len(inputs)] for n in range(0, len(arrays), len(inputs) or 1)]
        shares = request["weights"] if samples else [1.0]
        generated = request["generated"]
        return scheme_noise.expected_noise(file, samples or [inputs], shares, generated), ()
    if question == "ties":
        sides = zip(request["outputs"], arrays[::2], arrays[1::2], strict=True)
        return {"unexplained": ties.unexplained(file, inputs, list(sides))}, ()
    if question == "dependence":
        return {"inputs": dependence(file)}, ()
    if question == "values":
        return _values(file, inputs)
    pairs = zip(request["values"], arrays, strict=True)
    references = [ReferenceValue(**facts, array=array) for facts, array in pairs]
    how = request["outputs"], request["only_weights"]
    return measuring.measure_layers(file, inputs, references, *how), ()


def _values(file: FileGraph, inputs: Sequence[Array]) -> tuple[Message, list[Array]]:
    """For a file that is the reference: its own values, in the form of `ReferenceValue`."""
    values, facts, arrays = file.run_all(inputs), list[Message](), list[Array]()
    places: dict[Key, int] = {}

    def add(name: str, op: str, parents: list[int], is_weight: bool, array: Array) -> int:
        facts.append({"name": name, "op": op, "parents": parents, "is_weight": is_weight})
        arrays.append(array)
        return len(facts) - 1

    for key in file.inputs:
        places[key] = add(file.tensors[key].name, "input", [], False, values[key])
    for op in file.ops:
        parents = [places[key] for key in op.inputs]
        parents += [add(w.name, "weight", [], True, w.value) for w in file.weights_of(op)]
        for key in op.outputs:
            places[key] = add(file.tensors[key].name, op.type, parents, False, values[key])
    return {"values": facts, "outputs": [places[key] for key in file.outputs]}, arrays


def index_ranges(executable: Executable) -> list[tuple[int, int] | None]:
    """For each input that goes straight to a table's lookup: its first and last index."""
    file = graph_of(executable)

    def rows(key: Key, depth: int = 6) -> list[int]:
        found: list[int] = []
        for op in file.consumers[key] if depth else ():
            # Keras 3 adds the table's length to a negative index.
            wraps = op.type.upper() in _WRAP_INDICES and op.inputs[1:]
            if wraps or op.type.upper() in _KEEP_INDICES:
                found += rows(op.outputs[0], depth - 1)
            found += filter(None, [file.table_rows(op)])
        return found

    return [(0, min(found) - 1) if (found := rows(key)) else None for key in file.inputs]


def input_ranges(executable: Executable) -> list[tuple[float, float] | None]:
    """For each input that the file quantises, at once or after normalising it: the real values
    that it can stand for."""
    file = graph_of(executable)

    def first(key: Key) -> tuple[float, float] | None:
        if (tensor := file.tensors[key]).step:
            return tensor.low, tensor.high
        return next(filter(None, map(before, file.consumers[key])), None)

    def before(op: FileOp) -> tuple[float, float] | None:
        if op.type in ("QuantizeLinear", *MOVES_VALUES):
            return first(op.outputs[0])
        weights = file.weights_of(op) if op.type in _NORMALISE and not op.inputs[1:] else ()
        if not weights or not (after := first(op.outputs[0])):
            return None
        zero, one = (file.run_op(op, [np.full(1, x, weights[0].value.dtype)])[0] for x in (0, 1))
        with np.errstate(all="ignore"):
            lows, highs = np.sort([(end - zero) / (one - zero) for end in after], axis=0)
        # Each channel may have its own mean and deviation, and none of them may clip.
        low, high = float(lows.max()), float(highs.min())
        return (low, high) if -np.inf < low < high < np.inf else None

    return [*map(first, file.inputs)]


def dependence(file: FileGraph) -> list[list[int]]:
    """For each output: the inputs whose values it is computed from."""
    sources = {key: {number} for number, key in enumerate(file.inputs)}
    for op in file.ops:
        used = () if op.type.upper() in _IGNORE_VALUES else op.inputs
        sources.update({own: {n for key in used for n in sources[key]} for own in op.outputs})
    return [sorted(sources.get(key, ())) for key in file.outputs]
