"""Prepares a program for a backend: in a form that it takes, with the slots that feed it."""

import dataclasses
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import store
from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array, Spec, same_bits
from lockstep.backends import interface
from lockstep.backends.client import Ready
from lockstep.backends.process import scratch_folder
from lockstep.backends.registry import BackendSpec
from lockstep.engine.source_worker import worker_for
from lockstep.ir.program import (
    IMPORTED_MLIR,
    OPEN_STABLEHLO,
    SAVED_MODEL,
    STABLEHLO,
    Export,
    Exported,
    Program,
)
from lockstep.outcome import Failure, Stage, State
from lockstep.record.call import Call
from lockstep.sources import opening

MAX_PLANS = 64
"""How many shapes, and values of compile-time constants, are remembered for one program."""

_AS_SHIPPED = "converted from the model's own files, as your TFLiteConverter would"


@dataclass(frozen=True, eq=False)
class ProgramPlan:
    program: interface.Program
    slots: tuple[int, ...]
    """The slot of the source's program that feeds each input of the backend's."""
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
    """A program's plans, each with the weights that it embeds."""

    plans: OrderedDict[Hashable, tuple[ProgramPlan, list[Any]]] = field(default_factory=OrderedDict)
    baked: frozenset[int] = frozenset()
    lock: threading.Lock = field(default_factory=threading.Lock)


_known: weakref.WeakKeyDictionary[Program, _Known] = weakref.WeakKeyDictionary()


def plan_for(
    source: Program,
    values: Sequence[Array | None],
    initial: State,
    ready: Ready,
    timeout: float | None,
    from_file: bool = False,
) -> ProgramPlan | Failure:
    """The plan for one value per slot. It is shared by all sessions that call this program.

    A weight is embedded only while it still has its initial value. Once some call has changed it,
    it becomes an input, so that training does not compile at every step. With no `timeout`, only a
    plan that is already made is returned. With `from_file`, the backend converts the model on disk.
    """
    if not (form := form_for(source, ready)):
        title = opening.formats()[source.format].title
        summary = f"It takes {' or '.join(ready.forms)}, which a model of {title} cannot become."
        if set(IMPORTED_MLIR) & set(ready.forms) & set(source.forms):
            return Failure(Stage.IMPORT, f"A model of {title} needs --iree_shapes=static.")
        return Failure(Stage.IMPORT, f"{summary} Select another backend.")
    embedded = tuple(
        index
        for index, slot in enumerate(source.slots)
        if (ready.info.embeds_weights or form == OPEN_STABLEHLO)
        and slot.kind in ("variable", "constant")
        and slot.name not in source.written
        and values[index] is initial.get(slot.name)
    )
    weights: list[Any] = [values[index] for index in embedded]
    known = _known.setdefault(source, _Known())
    file, is_whole = source.source, from_file or len(embedded) == len(source.state_names)
    is_opened = bool(file and file.kind in ready.info.opens and is_whole and file.is_unchanged)

    def key() -> Hashable:
        if from_file or is_opened:
            return "file", form
        if form in (OPEN_STABLEHLO, interface.SIGNATURE):
            return form, embedded
        baked = sorted(known.baked) if form != SAVED_MODEL else ()
        constants = tuple((i, v.tobytes()) for i in baked if (v := values[i]) is not None)
        return form, tuple(v if v is None else v.shape for v in values), embedded, constants

    with known.lock:
        found = known.plans.get(key())
        if found and all(map(same_bits, found[1], weights)):
            known.plans.move_to_end(key())
            return found[0]
        if timeout is None:
            return Failure(Stage.IMPORT, "It has not been lowered.")
        if from_file or is_opened or form == interface.SIGNATURE:
            plan: ProgramPlan | Failure = _of_file(source, form, from_file and not is_opened)
        else:
            plan = _exported(source, values, form, embedded, known, timeout)
        if isinstance(plan, ProgramPlan):
            known.plans[key()] = plan, weights
            while len(known.plans) > MAX_PLANS:
                known.plans.popitem(last=False)
        return plan


def form_for(source: Program, ready: Ready) -> str:
    """The first that the backend takes and the program has, or that another source can give."""
    is_open = ready.info.shapes == "dynamic"
    forms = [OPEN_STABLEHLO if is_open and form == STABLEHLO else form for form in ready.forms]
    forms = [form for form in forms if not (is_open and form in IMPORTED_MLIR)]
    own = (form for form in forms if form in (*source.forms, interface.SIGNATURE))
    return next(own, "") or next((form for form in forms if opening.adopter_of(source, form)), "")


def _of_file(source: Program, form: str, converts: bool) -> ProgramPlan:
    """For a file that has its weights and its variables inside."""
    facts: dict[str, Any] = {"source": source.source, "keeps_state": bool(source.written)}
    program = interface.Program(
        source.name, source.arguments, source.output_specs, form=form, **facts
    )
    route = _AS_SHIPPED if converts else "the file as it is"
    route += ". Its variables stay inside, so only outputs are compared" * bool(source.written)
    slots = tuple(index for index, slot in enumerate(source.slots) if slot.kind == "argument")
    return ProgramPlan(program, slots, None, route=route)


def export(source: Program, request: Export) -> Exported:
    """A task for the worker."""
    adopter = None if request.form in source.forms else opening.adopter_of(source, request.form)
    return (adopter.adopt(source, request.values) if adopter else source).export(request)


def _fed(source: Program, values: Sequence[Any], form: str, embedded: Sequence[int]) -> list[int]:
    """The slots that a backend gets with each call."""
    fed = [
        i for i, slot in enumerate(source.slots) if slot.kind != "resource" and i not in embedded
    ]
    if form != OPEN_STABLEHLO:
        return fed
    if sum(values[index].nbytes for index in embedded) >= LARGE_WEIGHTS_BYTES:
        fed += (index for index in embedded if values[index].size > 1)
    return sorted(fed, key=lambda index: (source.slots[index].kind != "argument", index))


def _exported(
    source: Program,
    values: Sequence[Any],
    form: str,
    embedded: Sequence[int],
    known: _Known,
    timeout: float,
) -> ProgramPlan | Failure:
    adopter = None if form in source.forms else opening.adopter_of(source, form)
    folder = None if form in (STABLEHLO, *IMPORTED_MLIR) else scratch_folder("model")
    fed, is_open = _fed(source, values, form, embedded), form == OPEN_STABLEHLO
    made = worker_for(adopter.name if adopter else source.format).perform(
        export,
        source,
        Export(form, values, fed, folder or Path(), known.baked),
        timeout=timeout,
        doing="lowering the function",
        stage=Stage.IMPORT,
        keep=[v for slot, v in zip(source.slots, values, strict=True) if slot.kind != "argument"],
    )
    if isinstance(made, Failure):
        return made
    # It only grows, so that a key never leaves out a value that its program holds.
    known.baked |= made.baked
    inputs = list(enumerate(made.inputs))
    weights = {at: values[slot] for at, slot in inputs if form == STABLEHLO and slot in embedded}
    slots = tuple(slot for at, slot in inputs if at not in weights)
    program = interface.Program(
        source.name,
        tuple(
            source.slots[i].spec if is_open else Spec.of(source.slots[i].name, values[i])
            for i in slots
        ),
        (*made.outputs, *made.updates),
        made.text,
        weights,
        folder if form == SAVED_MODEL else None,
        len(slots) - made.state if is_open else None,
        len(made.outputs) if is_open else None,
        compiler_options=made.compiler_options,
        form=STABLEHLO if is_open else form,
        folder=None if made.text else folder,
    )
    if folder:
        weakref.finalize(
            program, _remove, folder, [v for v in values if v is not None and store.place_of(v)]
        )
    # What a deployment has inside the program, and this one is given with each call.
    route, state = [made.route], (source.slots[index] for index in fed)
    if is_open:
        route += ["weights are set after loading"] * (made.state > len(source.written))
    else:
        is_fed = any(slot.kind != "argument" and not source.writes(slot) for slot in state)
        route += ["weights are arguments"] * is_fed
        route += ["variables are passed in and out"] * bool(source.written)
    precomputed = bool(made.baked or source.literals) and not made.uses_inputs
    updates = tuple(spec.name for spec in made.updates)
    return ProgramPlan(program, slots, updates, precomputed, "; ".join(route))


def _remove(folder: Path, stored: Sequence[Array]) -> None:
    """An export may refer to the `stored` arrays, so they live for as long as its folder."""
    shutil.rmtree(folder, ignore_errors=True)
