"""Finds the pieces that a file joins into one output, and where each of them ends up."""

from collections.abc import Callable, Mapping

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.parts import AxisFacts
from lockstep.ir.trace import Value
from lockstep.layers.network import Network

_JOINS = "CONCAT", "CONCATENATION", "PACK", "QLINEARCONCAT"
_MOVES = frozenset(
    """EXPAND_DIMS FLATTEN GATHER RESHAPE REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE
    TRANSPOSE UNPACK UNSQUEEZE""".split()
)
_KEEP_PLACES = frozenset(
    """ADD CAST CLIP DEQUANTIZE DEQUANTIZELINEAR DIV IDENTITY LOGISTIC MAXIMUM MINIMUM MUL QUANTIZE
    QLINEARADD QLINEARMUL QLINEARSIGMOID QUANTIZELINEAR RELU SIGMOID SUB TANH""".split()
)

_FIRST_MARK = 1 << 20
"""Each piece is filled with a whole number from here on. A constant piece keeps its own values."""


def along_axes(
    file: Network,
    exact: Network,
    values: Mapping[Value, Array],
    output: Value,
    view: Callable[[Array], Array],
) -> list[AxisFacts]:
    """For each axis of an output: the `pieces` that its places are in, and their `names`.

    `values` are those of a run of `exact`, and `view` gives the output as it is judged. `step`
    is that of the output's last rounding.
    """
    names, steps = list[str](), list[float]()

    def marks(key: Value) -> Array | None:
        """The tensor with each value replaced by the mark of its piece, if it has pieces."""
        steps.append(file.ranges[key].step)
        if not (step := file.producers.get(key)):
            return None
        given, kind = dict(values), step.op.type.rpartition(".")[2].upper()
        floats = [name for name in file.takes[step] if values[name].dtype == np.float32]
        if kind in _JOINS:
            for name in floats:
                if (own := marks(name)) is None:
                    own = np.full(values[name].shape, _FIRST_MARK + len(names), np.float32)
                    names.append(f"that the Concat {step.name} ({step.op.type}) joins with others")
                given[name] = own
        elif len(floats) != 1 or not (kind in _MOVES or kind in _KEEP_PLACES):
            return None
        elif (own := marks(floats[0])) is None or kind in _KEEP_PLACES:
            return own if own is not None and own.shape == values[key].shape else None
        else:
            given[floats[0]] = own
        return exact.results(step, given)[key]

    found, axes = marks(output), []
    found, last_step = None if found is None else view(found), next(filter(None, steps), 0.0)
    for axis, size in enumerate(view(values[output]).shape):
        pieces, own = np.zeros(size, int), [""]
        if found is not None:
            rows = np.moveaxis(found, axis, 0).reshape(size, -1).astype(float) - _FIRST_MARK
            rows = np.where((rows >= 0) & (rows < len(names)), rows, -1)
            ends, pieces = np.unique([rows.min(1), rows.max(1)], axis=1, return_inverse=True)
            own = [names[int(last)] if last >= 0 and ends.shape[1] > 1 else "" for last in ends[1]]
        axes.append(AxisFacts((), pieces.reshape(-1).tolist(), own, last_step))
    return axes
