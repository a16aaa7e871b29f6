"""Opens the file that a backend runs as a program of its own, so that it too has a reference."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep.arrays import Array
from lockstep.backends import adapting, registry
from lockstep.backends.adapting import Fit
from lockstep.backends.interface import Converted
from lockstep.backends.registry import BackendSpec, Options
from lockstep.engine.runners import Run, Runners
from lockstep.errors import UsageError
from lockstep.ir import slicing
from lockstep.ir.interpreter import OutOfSteps
from lockstep.ir.models import Binding
from lockstep.ir.ops import Constant, ProgramError, Tensor
from lockstep.ir.trace import TooLarge, trace_call
from lockstep.layers import network
from lockstep.layers.network import Network
from lockstep.model_source import stamp_of
from lockstep.outcome import Failure, Outcome
from lockstep.record.call import Call
from lockstep.settings.config_file import LAUNCHER_KEYS
from lockstep.sources import opening

OF_PLACE = *LAUNCHER_KEYS, "xnnpack", "delegate", "delegate_options"
"""The options that say where a file runs."""

_OF_RUNTIME = *OF_PLACE, "graph_optimizations", "disabled_optimizers"

_NO_LAYERS = "Only a .tflite or an .onnx file can be opened layer by layer."

CANNOT_RUN = ProgramError, OutOfSteps, TooLarge
"""What running a file op by op may raise."""


def why(error: Exception) -> str:
    too_large = f"its values take more than {network.MAX_BYTES >> 30} GiB"
    return (
        too_large
        if isinstance(error, TooLarge)
        else str(error).rstrip(".") or "it runs too many ops"
    )


@dataclass(frozen=True, eq=False)
class OwnFile:
    path: Path
    binding: Binding
    fits: Sequence[Fit | None]
    """For each of the model's inputs."""
    given: Sequence[int]
    """The file's outputs that the backend returns, by their numbers."""
    spec: BackendSpec
    keep_float: Sequence[str] = ()
    _runners: list[Runners] = field(default_factory=list)

    def args(self, call: Call) -> tuple[Array, ...]:
        pairs = zip(self.fits, call.args, strict=True)
        given = {fit.name_in_file: fit.apply(value) for fit, value in pairs if fit}
        return tuple(given[name] for name in self.binding.program.names[0])

    def unrounded_args(self, call: Call) -> list[Array]:
        """Floats stay in the model's type, as narrowing them is one of the file's roundings."""
        fits = [
            fit and (replace(fit, cast_to="") if "float" in fit.cast_to else fit)
            for fit in self.fits
        ]
        return list(replace(self, fits=fits).args(call))

    def call(self, call: Call) -> Call:
        """From the first values of its variables."""
        return Call.of(replace(self.binding, args=self.args(call)))

    def network(self, call: Call, opens_loops: bool = True) -> Network:
        own = self.call(call)
        return Network(own.program, own.values(""), opens_loops)

    def places(self, outcome: Outcome) -> list[tuple[int, adapting.Axes]]:
        """For each of the model's outputs: the file's, and how that is transposed."""
        found = outcome.places or [(at, None) for at in range(len(self.given))]
        return [(self.given[at], axes) for at, axes in found]

    def as_models(self, run: Run, outputs: Sequence[Array]) -> list[Array]:
        """The file's outputs in the order, the layouts and the types of the model's."""
        places = self.places(run.outcomes[self.spec.name])
        pairs = zip(places, run.outcomes[run.reference].outputs, strict=False)
        return [adapting.as_given(outputs[at], axes, right) for (at, axes), right in pairs]

    def as_stated(self, run: Run) -> list[Array] | Failure:
        """The model's outputs as the file's own reference computes them, in its stated types."""
        outcome = run.runners.source(run.reference).run(self.call(run.call))
        return outcome.failure or self.as_models(run, outcome.outputs)

    def constant(self, name: str) -> Array | None:
        """The value of an input of the model's that the file holds under the same name."""
        literals = (op for op in self.binding.program.ops() if isinstance(op, Constant))
        return self.binding.initial.get(
            name, next((op.value for op in literals if op.name == name), None)
        )

    @property
    def has_runtime(self) -> bool:
        """False for a model that its own framework runs, and for a device's recorded outputs."""
        is_recorded = self.spec.factory == registry.RECORDED
        return not is_recorded and self.binding.program.format in ("onnx", "tflite")

    def runners(self, like: Runners) -> Runners:
        """Its reference, and its runtime as a backend that takes any program."""
        if not self._runners:
            spec, kind = self.spec, self.binding.program.format
            name = (
                "onnxruntime"
                if kind == "onnx"
                else "tflite" + "_arm64" * bool(spec.options.get("arm64"))
            )
            keys = [
                key
                for key in spec.options
                if key in _OF_RUNTIME and (kind != "onnx" or key != "xnnpack")
            ]
            own = replace(spec, options=Options({key: spec.options[key] for key in keys}))
            own = replace(own, factory=registry.BUILT_IN[name]) if spec.is_shipped_file else own
            settings = replace(
                like.settings,
                reference_backend=registry.NUMPY,
                own_reference=registry.NUMPY,
                audit=False,
            )
            self._runners.append(Runners(settings, [own]))
        return self._runners[0]

    def run_alone(self, run: Run) -> Run:
        """The same call of the file, on its runtime and on its own reference."""
        return replace(self.runners(run.runners).run(self.call(run.call)), rules=())

    def on_runtime(self, run: Run) -> dict[str, tuple[Array, Array]]:
        """For each value: what the runtime gives, and what its inputs there should give. It is
        empty if the runtime cannot return every value."""
        call, name = self.call(run.call), self.spec.name
        trace = trace_call(call.program, call.values(name), network.MAX_BYTES)
        steps = [step for step in trace.steps if step.cuttable]
        piece = slicing.cut(trace, steps, values := slicing.intermediates(trace, steps))
        outcome = self.runners(run.runners).run_again(Call.of(piece), [name]).outcomes[name]
        own, found = (
            dict(zip(values, outcome.outputs, strict=False)),
            dict[str, tuple[Array, Array]](),
        )
        for step in steps if own else ():
            given = [Tensor(own[v]) if v in own else v.tensor for v in step.inputs]
            right = step.op.execute(given)
            found |= {
                v.name: (network.held(own[v]), network.held(right[at].value))
                for at, v in step.outputs.items()
                if v in own
            }
        return found


@functools.lru_cache(2)
def _opened(path: Path, stamp: str) -> Any:
    return opening.model_of(opening.load_model(path))


_known: weakref.WeakKeyDictionary[object, dict[str, OwnFile | str]] = weakref.WeakKeyDictionary()


def own_file(runners: Runners, call: Call, backend: str) -> OwnFile | str:
    """Returns why not, as text."""
    spec, runner = runners.backends[backend], runners.backend(backend)
    if not spec.has_layers:
        return _NO_LAYERS
    if isinstance(plan := runner.plan(call), Failure):
        return plan.summary
    known = _known.setdefault(runner, {})
    if spec.is_shipped_file:
        if (key := call.program.name) not in known:
            known[key] = _of_shipped(spec, runner.describe(plan))
        return known[key]
    if isinstance(file := runner.converted(call), Failure):
        return file.summary
    if (key := str(file.contents)) not in known:
        known.clear()
        known[key] = _of_converted(spec, file)
    return known[key]


def _binding(path: Path, signature: str) -> Binding | str:
    try:
        model = _opened(path, stamp_of(path))
        binding = model.signature(signature if signature in model.functions else model.served[0])
    except UsageError as error:
        return str(error)
    return binding or f"{path} has no signature."


def _of_shipped(spec: BackendSpec, facts: Mapping[str, Any]) -> OwnFile | str:
    if not (file := spec.options.get("file") or facts.get("file")):
        return _NO_LAYERS
    path = Path(file)
    if not facts:
        return f"Its runtime cannot load {path}."
    if isinstance(binding := _binding(path, facts.get("signature", "")), str):
        return binding
    fits = [
        own["name_in_file"]
        and Fit(own["name_in_file"], tuple(own.get("axes", ())) or None, own.get("cast_to", ""))
        for own in facts["inputs"]
    ]
    given = [binding.program.names[1].index(own["name_in_file"]) for own in facts["outputs"]]
    return OwnFile(path, binding, fits, given, spec)


def _of_converted(spec: BackendSpec, file: Converted) -> OwnFile | str:
    if isinstance(binding := _binding(path := Path(str(file.contents)), file.signature), str):
        return binding
    taken, made = binding.program.names
    narrow = {own.name: own.dtype for own in binding.program.arguments}
    narrow = {name: dtype for name, dtype in narrow.items() if dtype in ("float16", "int32")}
    inputs = adapting.match_names(file.inputs or taken, taken) or taken
    if (outputs := adapting.match_names(file.outputs or made, made)) is None:
        return adapting.unmatched("outputs", made, file.outputs)
    return OwnFile(
        path,
        binding,
        [Fit(name, None, narrow.get(name, "")) for name in inputs],
        [*map(made.index, outputs)],
        spec,
        file.keep_float,
    )
