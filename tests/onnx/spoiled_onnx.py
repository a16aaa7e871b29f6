"""ONNX Runtime with a fault: it scales the result of each op of one type."""

import os
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lockstep.backends.interface import Info, Program
from lockstep.backends.onnx_runtime import OnnxRuntime
from lockstep.sources.onnx.nodes import subgraphs


class Scaling(OnnxRuntime):
    defaults: ClassVar = {**OnnxRuntime.defaults, "op": "", "factor": 1.001}

    def probe(self):
        return Info(super().probe().version, "CPU", embeds_weights=True)

    def switches(self, program):
        return ()

    def _spoil(self, graph):
        found = []
        for node in graph.node:
            found.append(node)
            for inner in subgraphs(node):
                self._spoil(inner)
            if node.op_type == self.options["op"]:
                name, factor = (
                    node.output[0],
                    numpy_helper.from_array(np.float32(self.options["factor"])),
                )
                node.output[0] = f"{name}/right"
                found.append(helper.make_node("Constant", [], [f"{name}/factor"], value=factor))
                found.append(helper.make_node("Mul", [node.output[0], f"{name}/factor"], [name]))
        del graph.node[:]
        graph.node.extend(found)

    def compile(self, program):
        model = onnx.load(program.onnx_file)
        self._spoil(model.graph)
        folder = Path(self.context.scratch, os.urandom(8).hex())
        folder.mkdir()
        onnx.save(model, folder / "model.onnx")
        return super().compile(
            Program(program.name, program.inputs, program.outputs, form="onnx", folder=folder)
        )
