"""Finds the pieces that a file joins into one output, and where each of them ends up."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.layers.file_graph import FileGraph, Key

_JOINS = "CONCAT", "CONCATENATION", "PACK", "QLINEARCONCAT"
_MOVES = frozenset(
    """EXPAND_DIMS FLATTEN GATHER RESHAPE REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE
    TRANSPOSE UNPACK UNSQUEEZE""".split()
)
_KEEP_PLACES = frozenset(
    """ADD CAST CLIP DEQUANTIZE DEQUANTIZELINEAR DIV IDENTITY LOGISTIC MAXIMUM MINIMUM MUL QUANTIZE
    QUANTIZELINEAR RELU SIGMOID SUB TANH""".split()
)

_FIRST_MARK = 1 << 20
"""Each piece is filled with a whole number from here on. A constant piece keeps its own values."""


def along_axes(
    file: FileGraph, exact: FileGraph, values: Mapping[Key, Array], output: Key
) -> list[dict[str, Any]]:
    """For each axis of an output, as JSON: the `pieces` that its places are in, and their `names`.

    `values` are those of a run of `exact`. `step` is that of the output's last rounding.
    """
    names, steps = list[str](), list[float]()

    def marks(key: Key) -> Array | None:
        """The tensor with each value replaced by the mark of its piece, if it has pieces."""
        steps.append(file.tensors[key].step)
        if not (op := file.producers.get(key)):
            return None
        given, kind = dict(values), op.type.upper()
        floats = [name for name in op.inputs if values[name].dtype == np.float32]
        if kind in _JOINS:
            joined = op.name or file.tensors[key].name
            for name in floats:
                if (own := marks(name)) is None:
                    own = np.full(values[name].shape, _FIRST_MARK + len(names), np.float32)
                    names.append(f"that the Concat {joined} ({op.type}) joins with others")
                given[name] = own
        elif len(floats) != 1 or not (kind in _MOVES or kind in _KEEP_PLACES):
            return None
        elif (own := marks(floats[0])) is None or kind in _KEEP_PLACES:
            return own if own is not None and own.shape == values[key].shape else None
        else:
            given[floats[0]] = own
        return exact.results(op, given)[key]

    found, axes = marks(output), []
    step = next(filter(None, steps), 0.0)
    for axis, size in enumerate(values[output].shape):
        pieces, own = np.zeros(size, int), [""]
        if found is not None:
            rows = np.moveaxis(found, axis, 0).reshape(size, -1).astype(float) - _FIRST_MARK
            rows = np.where((rows >= 0) & (rows < len(names)), rows, -1)
            ends, pieces = np.unique([rows.min(1), rows.max(1)], axis=1, return_inverse=True)
            own = [names[int(last)] if last >= 0 and ends.shape[1] > 1 else "" for last in ends[1]]
        axes.append({"pieces": pieces.reshape(-1).tolist(), "names": own, "step": step})
    return axes
