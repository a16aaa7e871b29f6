"""Imports a graph once for all shapes, with its variables as globals of the compiled module."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from lockstep.arrays import Array
from lockstep.errors import first_line
from lockstep.model import saving
from lockstep.model.graph import Graph
from lockstep.model.lowering import LoweringError

_PIPELINE = "tf-lower-to-mlprogram-and-hlo"


def import_dynamic(
    graph: Graph, values: Sequence[Array | None], fed: Sequence[int], scratch: Path
) -> str:
    """A module whose `main` takes the arguments. `set_state` takes the `fed` slots, and
    `get_state` returns the written variables; each exists only if it has something to do."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        names = saving.save_stateful(graph, values, fed, Path(folder))
        try:
            imported = tf.mlir.experimental.convert_saved_model(folder, ",".join(names), False)
            text = str(tf.mlir.experimental.run_pass_pipeline(imported, _PIPELINE, False))
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            log = str(getattr(error, "message", error))
            found = re.search(r"error: (.+)", log)
            raise LoweringError(first_line(found[1] if found else log), log) from None
    if left := re.search(r'= "(tf\.\w+)"|^ *"(tf\.\w+)"', text, re.MULTILINE):
        raise LoweringError(f"TensorFlow has no StableHLO for {left[1] or left[2]} here.", text)
    for name in names:
        if not re.search(rf"func\.func (public )?@{name}\(", text):
            raise LoweringError(f"TensorFlow's import dropped the function `{name}`.", text)
    return text
