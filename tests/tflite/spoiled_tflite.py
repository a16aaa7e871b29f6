"""LiteRT with a fault: it changes the weights of one op, or the scale of its result."""

import os
from pathlib import Path
from typing import ClassVar

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lockstep.backends.interface import Info, Program
from lockstep.backends.tflite import TfLite


class Spoiled(TfLite):
    defaults: ClassVar = {**TfLite.defaults, "op": "", "factor": 1.0, "steps": 0}

    def probe(self):
        return Info(super().probe().version, "CPU", embeds_weights=True)

    def switches(self, program):
        return ()

    def _spoil(self, model, graph, op):
        weights = graph.tensors[op.inputs[1]]
        if weights.type == schema.TensorType.FLOAT32:
            buffer = model.buffers[weights.buffer]
            buffer.data = (buffer.data.view("f") * np.float32(self.options["factor"])).view("u1")
            return
        weights.quantization.scale = weights.quantization.scale * np.float32(self.options["factor"])
        if len(op.inputs) > 2 and op.inputs[2] >= 0 and self.options["steps"]:
            bias, result = graph.tensors[op.inputs[2]], graph.tensors[op.outputs[0]]
            shift = self.options["steps"] * result.quantization.scale / bias.quantization.scale
            buffer = model.buffers[bias.buffer]
            buffer.data = (buffer.data.view("i4") + shift).astype("i4").view("u1")

    def compile(self, program):
        model = schema.ModelT.InitFromPackedBuf((program.folder / "model.tflite").read_bytes())
        for graph in model.subgraphs:
            for op in graph.operators or ():
                is_product = "Conv" in str(op.builtinOptions) or "Fully" in str(op.builtinOptions)
                if is_product and self.options["op"].encode() in graph.tensors[op.outputs[0]].name:
                    self._spoil(model, graph, op)
        (folder := Path(self.context.scratch, os.urandom(8).hex())).mkdir()
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        (folder / "model.tflite").write_bytes(builder.Output())
        return super().compile(
            Program(program.name, program.inputs, program.outputs, form="tflite", folder=folder)
        )
