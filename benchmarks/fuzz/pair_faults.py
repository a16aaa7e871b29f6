"""XLA with planted faults. Each needs one op to take the result of another."""

import json
import os

import numpy as np

from lockstep.backends import Executable
from lockstep.backends.xla import Xla


def edges(saved_model):
    """The types of each op and of an op that takes its result."""
    from tensorflow.core.protobuf import saved_model_pb2

    saved = saved_model_pb2.SavedModel.FromString((saved_model / "saved_model.pb").read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        types = {node.name: node.op for node in function.node_def}
        for node in function.node_def:
            yield from ([types.get(name.partition(":")[0]), node.op] for name in node.input)


class PairFaults(Xla):
    defaults = {"wrong": [], "crashing": [], "log": ""}  # noqa: RUF012

    def compile(self, program):
        found = list(edges(program.saved_model))
        if self.options["log"]:
            with open(self.options["log"], "a") as log:
                log.write(json.dumps(found) + "\n")
        if any(pair in found for pair in self.options["crashing"]):
            os.abort()
        honest = super().compile(program)
        return _Wrong(honest) if any(pair in found for pair in self.options["wrong"]) else honest


class _Wrong(Executable):
    """Changes the last output, which need not come from the two ops."""

    def __init__(self, honest):
        self.honest = honest

    def run(self, inputs):
        *others, last = self.honest.run(inputs)
        return [
            *others,
            np.asarray(~last if last.dtype.kind in "biu" else 2 * last + 1, last.dtype),
        ]
