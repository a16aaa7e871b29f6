"""A function for `lockstep check --after`, as in docs/guides/onnx.md."""

import numpy as np


def unit_length(outputs):
    rows = outputs["y"]
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
