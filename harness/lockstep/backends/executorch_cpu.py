"""ExecuTorch on the CPU, running a `.pte` file or what it makes of a PyTorch module."""

import importlib.metadata
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from lockstep.arrays import Array
from lockstep.backends import from_torch
from lockstep.backends.from_torch import TORCH_EXPORT
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError, Switch
from lockstep.console import plural
from lockstep.errors import first_line
from lockstep.outcome import Stage


def _part(name: str) -> Any:
    return from_torch.import_package(f"executorch.{name}", "executorch")


def version() -> str:
    from_torch.import_torch()
    _part("runtime")
    return f"ExecuTorch {importlib.metadata.version('executorch')}"


def load_file(model: bytes) -> Any:
    return _part("runtime").Runtime.get().load_program(model)


class _OfTensors(Executable):
    """It calls a function of tensors. `count` is how many of the last results are its outputs."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self._function, self._count = function, count
        self.orders: dict[int, Sequence[int]] = {}
        """How each input's axes lie in memory. The runtime would misread any other layout."""

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], Any]:
        from lockstep.sources.pytorch import tensors

        given = [tensors.to_own_tensor(x, self.orders.get(n, ())) for n, x in enumerate(inputs)]
        return lambda: self._function(*given)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        from lockstep.sources.pytorch import tensors

        try:
            found = list(self.prepare(inputs)())
        except RuntimeError as error:
            raise StageError(Stage.RUN, first_line(error), str(error)) from None
        return [tensors.to_array(own).copy() for own in found[-self._count :]]


class PteExecutable(_OfTensors):
    """A file returns the inputs and buffers that it changes before its outputs."""

    def __init__(self, model: bytes, name: str, count: int) -> None:
        super().__init__(lambda *given: self.method.execute(given), count)
        self._model, self._name = model, name
        self.restart()

    def restart(self) -> None:
        try:
            self._program = load_file(self._model)
            self.method = self._program.load_method(self._name)
        except RuntimeError as error:
            summary = f"The runtime cannot load it: {first_line(error)}"
            raise StageError(Stage.COMPILE, summary, str(error)) from None


def facts_of(model: bytes, name: str) -> tuple[str, dict[int, Sequence[int]]]:
    """How a method is quantised, if it is, and its `orders`."""
    program = _part("exir._serialize._program").deserialize_pte_binary(model).program
    plan = next(own for own in program.execution_plan if own.name == name)
    orders = (getattr(plan.values[at].val, "dim_order", ()) for at in plan.inputs)
    return _scheme_of(program, plan), dict(enumerate(orders))


def _scheme_of(program: Any, plan: Any) -> str:
    """It may be quantised in its own kernels, or in what it gives XNNPACK."""
    if any(own.name.startswith("quantized") for own in plan.operators):
        return "int8"
    parts = (own.processed.index for own in plan.delegates if own.id == "XnnpackBackend")
    return "int8" * any(_has_scales(program.backend_delegate_data[at].data) for at in parts)


def _has_scales(data: bytes) -> bool:
    """Whether an XNNPACK graph has an `XNNQuantizedTensorValue`, the second kind of `XValue`."""
    tables = from_torch.import_package("flatbuffers", "flatbuffers").table
    start = int.from_bytes(data[10:14], "little")  # ExecuTorch's header says where it is.
    graph = tables.Table(data, start + int.from_bytes(data[start : start + 4], "little"))
    first, count = graph.Vector(field := graph.Offset(8)), graph.VectorLen(field)
    values = (tables.Table(data, graph.Indirect(first + 4 * at)) for at in range(count))
    return any(own.Offset(4) and data[own.Pos + own.Offset(4)] == 2 for own in values)


class ExecuTorch(Backend):
    form = TORCH_EXPORT
    defaults: ClassVar[Mapping[str, Any]] = {"xnnpack": True, "runtime": True}
    """Without `runtime`, PyTorch runs the program that ExecuTorch has converted."""

    def probe(self) -> Info:
        device = "CPU" + " (XNNPACK)" * self.options["xnnpack"]
        return Info(
            version(),
            device,
            True,
            through={TORCH_EXPORT: "to_edge_transform_and_lower"},
            weight_copies={TORCH_EXPORT: 3},
        )

    def variations(self) -> Sequence[Mapping[str, Any]]:
        return [{"xnnpack": not self.options["xnnpack"]}]

    def switches(self, program: Program) -> Sequence[Switch]:
        setting = "give to_edge_transform_and_lower no partitioner"
        delegate = Switch("XNNPACK", {"xnnpack": False}, setting, "runtime's delegate")
        return [
            *[delegate] * self.options["xnnpack"],
            Switch("the portable kernels", {"xnnpack": False, "runtime": False}, "", "runtime"),
            Switch("to_edge", {}, "", "conversion"),
        ]

    def _edge(self, callee: Any) -> Any:
        xnnpack = _part("backends.xnnpack.partition.xnnpack_partitioner")
        parts = [xnnpack.XnnpackPartitioner()] if self.options["xnnpack"] else []
        with callee.modes():
            return _part("exir").to_edge_transform_and_lower(callee.exported(), partitioner=parts)

    def compile(self, program: Program) -> Executable:
        callee, count = from_torch.callee_of(program), len(program.outputs)

        def convert() -> bytes:
            edge = self._edge(callee)
            calls = [
                str(n.target)
                for n in edge.exported_program().graph.nodes
                if n.op == "call_function"
            ]
            facts = [
                sum(word in own for own in calls) for word in ("call_delegate", "EdgeOpOverload")
            ]
            return json.dumps(facts).encode() + b"\n" + bytes(edge.to_executorch().buffer)

        try:
            if not self.options["runtime"]:
                return _OfTensors(self._edge(callee).exported_program().module(), count)
            made = from_torch.cached(self.context, callee, ["executorch", self.options], convert)
        except StageError:
            raise
        except Exception as error:  # Each of its passes has errors of its own.
            raise from_torch.refusal("ExecuTorch", error, callee) from None
        facts, _, model = made.partition(b"\n")
        executable, (parts, others) = PteExecutable(model, "forward", count), json.loads(facts)
        executable.orders = {n: x.dim_order() for n, x in enumerate(callee.examples())}
        if self.options["xnnpack"]:
            rest = f", and the portable kernels ran {plural(others, 'op')}" * bool(others)
            executable.notes = (f"XNNPACK ran{rest}" if parts else "XNNPACK did not run",)
        if callee.open_axes:
            executable.notes += ("its open dimensions were set for each call",)
        return executable
