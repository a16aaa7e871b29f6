"""A graph of ATen ops as a program, with the user's code that it was made from."""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from lockstep import store
from lockstep.arrays import HUGE_WEIGHTS_BYTES, Array, dtype_named, same_bits
from lockstep.errors import first_line
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Access, Block, Node, ProgramError, Role
from lockstep.ir.program import (
    TORCH_EXPORT,
    TORCH_MLIR,
    TORCH_MODULE,
    TORCH_OPS,
    Export,
    Exported,
    ExportError,
    Program,
    Reproducer,
    Runner,
    Values,
)
from lockstep.ir.sites import raised_at
from lockstep.outcome import Outcome, State
from lockstep.sources.pytorch import code, graphs, ops, tensors
from lockstep.sources.pytorch.copies import Flat, UsersCall, Weight
from lockstep.sources.pytorch.scripts import Script

_SAVED, _HANDED = "graph.json", "program.pickle"

_only_reading: weakref.WeakSet[Program] = weakref.WeakSet()
"""The programs that a run has shown to change no tensor. Later runs share its stored weights."""


@dataclass(frozen=True, eq=False)
class TorchProgram(Program):
    data: str
    """A graph that takes every slot, and returns the outputs and then the written variables,
    which are in the order of the slots."""
    call: UsersCall | None = None
    """The user's code. Its arguments are the first slots, and its weights come next."""
    changed: tuple[int, ...] = ()
    """The arguments that a call changes. Their new values are the last outputs."""
    refusal: str = ""
    """Why `torch.export` refuses the user's code. The graph then records one run of it."""
    sizes: tuple[tuple[str, int, str, int, int], ...] = ()
    """For each open axis: its argument, its number, its size's name, the least and the most."""
    training: str = ""
    """A sentence on what it does because it is in training mode."""

    format: ClassVar[str] = "torch"
    forms: ClassVar[tuple[str, ...]] = TORCH_MODULE, TORCH_EXPORT, TORCH_OPS, TORCH_MLIR
    """The first is the user's code, for a backend that needs no export. The second is that too,
    unless it changes tensors. The third is always the graph, which imports none of that code."""

    @functools.cached_property
    def graph(self) -> graphs.Graph:
        return dict(json.loads(self.data))

    @functools.cached_property
    def main(self) -> Block:
        types = [dtype_named(slot.spec.dtype) for slot in self.slots]
        pure, count = ops.block_of(self.graph, types)[0], len(self.outputs)
        arguments, reads, writes = list(pure.arguments), [], []
        updates = dict(zip(self.written, pure.results[count:], strict=True))
        for at, slot in enumerate(self.slots):
            if slot.kind == "variable":
                held = arguments[at] = f"variable {slot.name}"
                reads.append(
                    Node(Access(slot.name, Role.READ, types[at]), [held], [pure.arguments[at]])
                )
                write = Access(slot.name, Role.WRITE, types[at])
                writes.append(Node(write, [held, updates[slot.name]], []))
        return Block(arguments, [*reads, *pure.nodes, *writes], pure.results[:count])

    @property
    def size_names(self) -> Mapping[tuple[str, int], str]:
        return {(name, axis): size for name, axis, size, *_ in self.sizes if size.isidentifier()}

    @property
    def exporter(self) -> str:
        return ("PyTorch's tracer" if self.refusal else "torch.export") * bool(self.call)

    @property
    def remarks(self) -> Sequence[str]:
        return [self.training] if self.training else []

    @functools.cached_property
    def can_run_here(self) -> bool:
        """A custom op is registered by the user's own imports."""
        for _ in range(2):
            with contextlib.suppress(graphs.Unsupported):
                return all(graphs.target_of(node["op"]) for node in graphs.all_nodes(self.graph))
            with contextlib.suppress(Exception):
                if self.call:
                    self.call.target.import_classes()
        return False

    def cut(self, block: Block, **fields: Any) -> Program:
        return TorchProgram(**fields, data=json.dumps(ops.graph_of(block)))

    def contents(self) -> Iterable[bytes]:
        parts = (
            (self.call.target.body, self.call.target.shared, self.call.form.body)
            if self.call
            else ()
        )
        return self.data.encode(), *parts

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        (folder / _SAVED).write_text(self.data, "utf-8")
        return {key: getattr(self, key) for key in ("changed", "refusal", "sizes", "training")}

    @classmethod
    def load(cls, folder: Path, facts: Mapping[str, Any], **fields: Any) -> TorchProgram:
        program = cls(
            **fields,
            data=(folder / _SAVED).read_text("utf-8"),
            changed=tuple(facts["changed"]),
            refusal=facts["refusal"],
            sizes=tuple(map(tuple, facts["sizes"])),
            training=facts["training"],
        )
        try:
            _ = program.main
        except graphs.Unsupported as error:
            raise ValueError(str(error)) from None
        return program

    def runner(self, is_timed: bool = False) -> Runner:
        return _Eager(replace(self))

    def reproducer(self, folder: Path, values: Values, embeds_weights: bool) -> Reproducer:
        fed = [n for n, s in enumerate(self.slots) if s.kind != "constant" or not embeds_weights]
        return Script(Callee(self, values, self._without_numbers(fed), False))

    def _without_numbers(self, fed: Iterable[int]) -> list[int]:
        baked = code.number_arguments(self.graph)
        return [at for at in fed if at not in baked]

    def export(self, request: Export) -> Exported:
        if self.refusal and request.form != TORCH_MODULE:
            raise ExportError(self.refusal, kind="torch.export")
        values, fed = request.values, self._without_numbers(request.fed)
        is_pure = not (self.written or self.changed or (self.call and self.call.takes_gradients))
        if request.form == TORCH_MLIR and sum(x.nbytes for x in values) > HUGE_WEIGHTS_BYTES:
            fed = self._without_numbers(range(len(values)))
        takes_weights = any(self.slots[at].kind != "argument" for at in fed)
        is_users = is_pure and not takes_weights and request.form != TORCH_OPS
        is_users = is_users or request.form == TORCH_MODULE
        callee = Callee(self, values, fed, is_users)
        route = "your own code" if callee.is_users else "its exported ops"
        text = ""
        if request.form == TORCH_MLIR:
            text, route = callee.as_mlir(), f"{route}, through iree.turbine.aot.export"
            route += ", with its open dimensions set for each call" * bool(self.sizes)
            route += "; weights are arguments" * (len(fed) > len(request.fed))
        else:
            with (request.folder / _HANDED).open("wb") as file:
                store.pickle_into(file, (replace(self, find_sites=dict), values, fed, is_users))
        baked = code.number_arguments(self.graph)
        return Exported(fed, self.output_specs, route, text, self.written_specs, baked)


class Callee:
    """A program as one of PyTorch's modules, which takes the slots in `fed` and holds the others.

    It is the user's own code if that is asked for and at hand, and otherwise the graph's.
    """

    def __init__(
        self, program: TorchProgram, values: Sequence[Any], fed: Sequence[int], is_users: bool
    ) -> None:
        self.program, self.values, self.fed = program, list(values), list(fed)
        self._call = program.call if is_users else None
        self.is_users = bool(self._call)

    @classmethod
    def handed(cls, folder: Path) -> Callee:
        """For a backend: what `TorchProgram.export` has just written into a private folder."""
        with (folder / _HANDED).open("rb") as file:
            found = cls(*pickle.load(file))
        if not found.program.can_run_here:
            _ = found.program.main  # It raises the error that names the op.
        return found

    @functools.cached_property
    def code(self) -> tuple[str, list[int]]:
        return code.text_of(self.program.graph, self.values, self.fed)

    def modes(self) -> contextlib.AbstractContextManager[object]:
        return self._call.modes() if self._call else torch.no_grad()

    def module(self, values: Sequence[Array] | None = None) -> Any:
        values, only_reads = values or self.values, self.program in _only_reading
        if self._call:
            weights = values[len(self._call.arguments) :][: len(self._call.target.weights)]
            return Flat(self._call, weights, only_reads)
        weights = [tensors.to_own_tensor(values[at]) for at in self.code[1]]
        return code.defined(self.code[0])["Model"](weights).eval()

    def examples(self, values: Sequence[Array] | None = None) -> tuple[torch.Tensor, ...]:
        """What `module` takes."""
        values = values or self.values
        if self._call:
            return tuple(map(Weight.tensor, self._call.arguments, values))
        return tuple(tensors.to_own_tensor(values[at]) for at in self.fed)

    @property
    def open_axes(self) -> tuple[dict[int, Any], ...] | None:
        """As `dynamic_shapes`, for a program that was exported with some."""
        specs = (self.program.slots[at].spec for at in self.fed)
        shapes = ([n for n, size in enumerate(own.shape or ()) if size is None] for own in specs)
        found = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in shapes)
        return found if any(found) else None

    def exported(self, is_open: bool = False) -> Any:
        with self.modes():
            shapes = self.open_axes if is_open else None
            return torch.export.export(self.module(), self.examples(), dynamic_shapes=shapes)

    def as_mlir(self) -> str:
        try:
            from iree.turbine import aot
        except ImportError as error:
            summary = f"iree.turbine does not load ({error}). Run: pip install iree-turbine"
            raise ExportError(summary) from None
        try:
            made = aot.export(self.exported().run_decompositions(aot.current_aot_decompositions()))
            return str(made.mlir_module.get_asm(enable_debug_info=False))
        except Exception as error:  # It raises its own errors, PyTorch's and MLIR's.
            raise ExportError(f"iree.turbine cannot convert it: {cause_of(error)}") from None

    def prepare(
        self,
        inputs: Sequence[Array],
        wrap: Callable[[Any], Any] = lambda function: function,
        is_timed: bool = False,
    ) -> tuple[Callable[[], Any], Callable[[Any], list[Array]]]:
        """A function that runs a new module on these inputs, and one that reads its results.

        `wrap` is given what the user would give `torch.compile`. A run that `is_timed` is not read.
        """
        program, values = self.program, list(self.values)
        for at, value in zip(self.fed, inputs, strict=True):
            values[at] = value
        with self.modes():
            module, args = self.module(values), self.examples(values)
        if self._call:
            module.state().function = wrap(module.state().function)
        function = module if self._call else wrap(module)

        def call() -> Any:
            with self.modes():
                return function(*args)

        def read(results: Any) -> list[Array]:
            if not self._call:
                return [*map(tensors.to_array, results)]
            after = [*map(tensors.to_array, (*args, *module.state().weights))]
            places = [
                *program.changed,
                *(n for n, s in enumerate(program.slots) if program.writes(s)),
            ]
            for at, value in enumerate(after):
                if at not in places and not same_bits(value, values[at]):
                    raise ProgramError(
                        f"The call changes {program.slots[at].name}, and {program.exporter} leaves "
                        "that change out."
                    )
            if not (places or program.refusal or self._call.takes_gradients):
                _only_reading.add(program)
            return [*map(tensors.to_array, results), *(after[at] for at in places)]

        return (is_timed and self._call and module.bare(args)) or call, read


def cause_of(error: BaseException) -> str:
    """PyTorch's tools wrap an error in several of their own, which only give advice."""
    while error.__cause__ and str(error.__cause__):
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"


class _Eager:
    def __init__(self, program: TorchProgram) -> None:
        self._program = program

    def _prepare(self, args: Sequence[Array], state: State, is_timed: bool = False) -> Any:
        program, sizes = self._program, dict[str, int]()
        shapes = {
            spec.name: value.shape for spec, value in zip(program.arguments, args, strict=True)
        }
        for name, axis, symbol, least, most in program.sizes:
            size = shapes[name][axis]
            if sizes.setdefault(symbol, size) != size or not least <= size <= most:
                wanted = sizes[symbol] if sizes[symbol] != size else f"from {least} to {most}"
                raise ProgramError(f"Axis {axis} of {name} has size {size}, and must be {wanted}.")
        values: list[Any] = program.values(args, state)
        fed = program._without_numbers(range(len(values)))
        return Callee(program, values, fed, True).prepare(
            [values[at] for at in fed], is_timed=is_timed
        )

    def prepare(self, args: Sequence[Array], state: State) -> Callable[[], object]:
        return self._prepare(args, state, True)[0]  # type: ignore[no-any-return]

    def run(self, args: Sequence[Array], state: State) -> Outcome:
        call, read = self._prepare(args, state)
        try:
            results = call()
        except Exception as error:  # The user's code may raise anything.
            if not self._program.call:
                # Op by op, the error names its op.
                Interpreter().run(self._program, self._program.values(args, state))
            raise ProgramError(
                f"{type(error).__name__}{raised_at(error)}: {first_line(error)}"
            ) from None
        arrays, count = read(results), len(self._program.outputs)
        updates = dict(zip(self._program.written, arrays[count:], strict=True))
        return Outcome(tuple(arrays[:count]), updates)
