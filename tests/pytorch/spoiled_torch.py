"""A backend that exports a module as any converter does, and has PyTorch run the result.

With `op`, it scales the result of each op of that type. It compiles nothing, and so is quick.
"""

from typing import ClassVar

import torch

from lockstep.backends import Backend, Executable, Info, from_torch
from lockstep.sources.pytorch import tensors


class _Run(Executable):
    def __init__(self, module):
        self._module = module

    def run(self, inputs):
        with torch.no_grad():
            return [*map(tensors.to_array, self._module(*map(tensors.to_own_tensor, inputs)))]


class Scaling(Backend):
    form = "torch export"
    defaults: ClassVar = {"op": "", "factor": 1.001}

    def probe(self):
        return Info("1", "CPU", embeds_weights=True)

    def compile(self, program):
        module = from_torch.callee_of(program).exported().module()
        for part in (own for own in module.modules() if isinstance(own, torch.fx.GraphModule)):
            for node in [own for own in part.graph.nodes if str(own.target) == self.options["op"]]:
                with part.graph.inserting_after(node):
                    scaled = part.graph.call_function(torch.mul, (node, self.options["factor"]))
                node.replace_all_uses_with(scaled, lambda user, own=scaled: user is not own)
            part.recompile()
        return _Run(module)
