"""Prepares a graph for a backend: a `Program`, and how to feed it from a call."""

import dataclasses
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array, Spec, same_bits
from lockstep.backends.client import Ready
from lockstep.backends.interface import Program
from lockstep.backends.process import scratch_folder
from lockstep.backends.registry import BackendSpec
from lockstep.engine.tensorflow_worker import worker
from lockstep.model import lowering, saving, stablehlo_ops
from lockstep.sources.tensorflow.graph import Graph
from lockstep.outcome import Failure, Stage, State
from lockstep.record.call import Call

MAX_PLANS = 64
"""How many shapes, and values of compile-time constants, are remembered for one graph."""

_AS_SHIPPED = "converted from the model's own files, as your TFLiteConverter would"
_SAVED = "from a SavedModel that Lockstep writes, for each call's shapes"


@dataclass(frozen=True, eq=False)
class ProgramPlan:
    program: Program
    slots: tuple[int, ...]
    """The slot of the graph that feeds each input of the program."""
    updates: tuple[str, ...] | None
    """The variable that each result after the outputs belongs to. `None` if they are hidden."""
    precomputed: bool = False
    route: str = ""
    """How the function reaches the backend, for users."""
    compile_errors: dict[tuple[BackendSpec, bool], Failure] = field(default_factory=dict)
    """Remembered, so that calling in a loop does not compile in a loop."""

    _calibrated: list[Any] = field(default_factory=list, init=False)

    def calibrated_for(self, call: Call, backend: str) -> "ProgramPlan":
        """A program for fixed shapes may fit none of the samples, and then has the call's own."""
        own, shapes = call.args_on(backend), [value.shape for value in call.args]
        fits = self.program.source or any([v.shape for v in x] == shapes for x in call.calibration)
        samples = call.calibration if call.calibration and fits else None
        calls = (dataclasses.replace(call, own_args={backend: x}) for x in samples or [own])
        return self._with_samples(samples or own, (self.inputs(c.values(backend)) for c in calls))

    def _with_samples(self, samples: object, inputs: Iterable[Sequence[Array]]) -> "ProgramPlan":
        """The plan for a backend that calibrates on these inputs. `samples` identifies them."""
        if not self._calibrated or self._calibrated[0] is not samples:
            folder = scratch_folder("calibration")
            program = dataclasses.replace(self.program, calibration=folder / "inputs.npz")
            weakref.finalize(program, shutil.rmtree, folder, ignore_errors=True)
            specs = program.inputs
            fitting = (x for x in inputs if all(map(Spec.admits, specs, (v.shape for v in x))))
            values = (v.astype(bytes) if v.dtype == object else v for x in fitting for v in x)
            np.savez(folder / "inputs.npz", *values)
            plan = dataclasses.replace(self, program=program, compile_errors={})
            self._calibrated[:] = samples, plan
        return self._calibrated[1]  # type: ignore[no-any-return]

    def inputs(self, values: Sequence[Array | None]) -> list[Array]:
        return [value for slot in self.slots if (value := values[slot]) is not None]


@dataclass
class _Known:
    """A graph's plans, each with the weights that its program embeds."""

    plans: OrderedDict[Hashable, tuple[ProgramPlan, list[Any]]] = field(default_factory=OrderedDict)
    baked: frozenset[int] = frozenset()
    lock: threading.Lock = field(default_factory=threading.Lock)


_known: weakref.WeakKeyDictionary[Graph, _Known] = weakref.WeakKeyDictionary()


def plan_for(
    graph: Graph,
    values: Sequence[Array | None],
    initial: State,
    ready: Ready,
    timeout: float | None,
    from_file: bool = False,
) -> ProgramPlan | Failure:
    """The plan for one value per slot. It is shared by all sessions that call this graph.

    A weight is embedded only while it still has its initial value. Once some call has changed it,
    it becomes an input, so that training does not compile at every step. With no `timeout`, only a
    plan that is already made is returned. With `from_file`, the backend converts the model on disk.
    """
    dynamic = ready.info.shapes == "dynamic"
    embedded = tuple(
        index
        for index, slot in enumerate(graph.slots)
        if (ready.info.embeds_weights or dynamic)
        and slot.kind in ("variable", "constant")
        and slot.name not in graph.written
        and values[index] is initial.get(slot.name)
    )
    weights: list[Any] = [values[index] for index in embedded]
    known = _known.setdefault(graph, _Known())

    def key() -> Hashable:
        if from_file:
            return "file"
        if dynamic or ready.form == "signature":
            return ready.form, embedded
        baked = sorted(known.baked) if ready.form == "stablehlo" else ()
        constants = tuple((i, v.tobytes()) for i in baked if (v := values[i]) is not None)
        return ready.form, tuple(v if v is None else v.shape for v in values), embedded, constants

    with known.lock:
        found = known.plans.get(key())
        if found and all(map(same_bits, found[1], weights)):
            known.plans.move_to_end(key())
            return found[0]
        if timeout is None:
            return Failure(Stage.IMPORT, "It has not been lowered.")
        planner = _Planner(graph, values, embedded, timeout)
        plan = planner.of_file(_AS_SHIPPED) if from_file else planner.plan(ready, known)
        if isinstance(plan, ProgramPlan):
            known.plans[key()] = plan, weights
            while len(known.plans) > MAX_PLANS:
                known.plans.popitem(last=False)
        return plan


@dataclass(frozen=True)
class _Planner:
    graph: Graph
    values: Sequence[Any]
    embedded: Sequence[int]
    timeout: float

    def of_file(self, route: str) -> ProgramPlan:
        """For a file that has its weights and its variables inside."""
        graph, outputs = self.graph, _outputs(self.graph)[: len(self.graph.outputs)]
        facts: dict[str, Any] = {"source": graph.source, "keeps_state": bool(graph.written)}
        program = Program(graph.name, graph.arguments, outputs, **facts)
        route += ". Its variables stay inside, so only outputs are compared" * bool(graph.written)
        return ProgramPlan(program, tuple(self._slots("argument")), None, route=route)

    def _route(self, form: str) -> str:
        """What a deployment has inside the program, and this one is given with each call."""
        fed = [self.graph.slots[index] for index in self._slots("variable", "constant")]
        parts = [form]
        parts += ["weights are arguments"] * any(not self.graph.writes(slot) for slot in fed)
        parts += ["variables are passed in and out"] * bool(self.graph.written)
        return "; ".join(parts)

    def plan(self, ready: Ready, known: _Known) -> ProgramPlan | Failure:
        if ready.form == "signature":
            return self.of_file("the file as it is")
        if ready.info.shapes == "dynamic":
            return self._dynamic()
        return self._lowered(known) if ready.form == "stablehlo" else self._saved()

    def _slots(self, *kinds: str) -> list[int]:
        """The slots of these kinds that the program takes as inputs."""
        slots = enumerate(self.graph.slots)
        return [i for i, slot in slots if slot.kind in kinds and i not in self.embedded]

    def _specs(self, slots: Sequence[int]) -> tuple[Spec, ...]:
        return tuple(Spec.of(self.graph.slots[slot].name, self.values[slot]) for slot in slots)

    def _export(self, task: Any, *args: Any) -> Any:
        pairs = zip(self.graph.slots, self.values, strict=True)
        return worker.perform(
            task,
            self.graph,
            self.values,
            *args,
            timeout=self.timeout,
            doing="lowering the function",
            stage=Stage.IMPORT,
            keep=[value for slot, value in pairs if slot.kind != "argument"],
        )

    def _lowered(self, known: _Known) -> ProgramPlan | Failure:
        if isinstance(lowered := self._export(lowering.lower, known.baked), Failure):
            return lowered
        # It only grows, so that a key never leaves out a value that its program holds.
        known.baked |= lowered.baked
        parameters = enumerate(lowered.inputs)
        weights = {at: self.values[slot] for at, slot in parameters if slot in self.embedded}
        slots = tuple(slot for slot in lowered.inputs if slot not in self.embedded)
        outputs = lowered.outputs + lowered.updates
        facts = self.graph.name, self._specs(slots), outputs, lowered.text, weights
        program = Program(*facts, compiler_options=stablehlo_ops.compiler_options(self.graph))
        precomputed = bool(lowered.baked or self.graph.literals) and not lowered.uses_inputs
        updates, route = tuple(s.name for s in lowered.updates), self._route(lowered.route)
        return ProgramPlan(program, slots, updates, precomputed, route)

    def _saved(self) -> ProgramPlan | Failure:
        graph, folder = self.graph, scratch_folder("model")
        slots = self._slots("argument", "variable", "constant")
        program = Program(graph.name, self._specs(slots), _outputs(graph), saved_model=folder)
        weakref.finalize(program, shutil.rmtree, folder, ignore_errors=True)
        precomputed = bool(graph.literals) and not graph.slots
        failure = self._export(lowering.save_for_shapes, slots, folder)
        return failure or ProgramPlan(
            program, tuple(slots), graph.written, precomputed, self._route(_SAVED)
        )

    def _dynamic(self) -> ProgramPlan | Failure:
        graph, arguments, state = self.graph, self._slots("argument"), self._slots("variable")
        if sum(self.values[index].nbytes for index in self.embedded) >= LARGE_WEIGHTS_BYTES:
            state = sorted({*state, *(i for i in self.embedded if self.values[i].size > 1)})
        imported = self._export(lowering.import_dynamic, state, scratch_folder("import"))
        if isinstance(imported, Failure):
            return imported
        text, route = imported
        route += "; weights are set after loading" * (len(state) > len(graph.written))
        inputs = tuple(graph.slots[index].spec for index in arguments + state)
        counts: dict[str, Any] = {"arguments": len(arguments), "results": len(graph.outputs)}
        program = Program(graph.name, inputs, _outputs(graph), text, **counts)
        return ProgramPlan(program, tuple(arguments + state), graph.written, route=route)


def _outputs(graph: Graph) -> tuple[Spec, ...]:
    """The outputs, whose shapes are not known, and then the written variables."""
    outputs = [Spec(path, dtype, None) for path, dtype in saving.output_types(graph).items()]
    return (*outputs, *(slot.spec for slot in graph.slots if graph.writes(slot)))
