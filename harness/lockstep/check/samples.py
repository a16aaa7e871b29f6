"""Decides which functions are checked, and on which inputs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, frozen
from lockstep.check import generation, input_files
from lockstep.check.generation import Recipe
from lockstep.errors import UsageError, unknown
from lockstep.execution.running import run_on_tf
from lockstep.model import files
from lockstep.model.seeding import seeded
from lockstep.model.tracing import Binding, Model


@dataclass(frozen=True)
class Sample:
    label: str
    binding: Binding


def open_model(path: str, named: Sequence[str], **options: Any) -> tuple[Model, Sequence[str]]:
    """The model, and the `named` functions or else all that are not wrappers of others."""
    with seeded(0):
        root = files.load_model(path, **options)
    model = Model.build("model", lambda: root, ())
    for name in named:
        model.require(name)
    return model, named or [
        f for f in model.functions if f not in getattr(root, files.DUPLICATES, ())
    ]


def _given(model: Model, function: str, inputs: Path, allow_code: bool) -> list[Sample]:
    if model.fixed_signature(function) is None:
        names = list(inspect.signature(model.functions[function].python_function).parameters)
        return [
            Sample(given.origin, model.bind_arrays(function, given.positional, given.named))
            for given in input_files.read(inputs, names, allow_code)
        ]
    specs = model.signature_binding(function).graph.arguments
    return [
        Sample(
            given.origin,
            model.signature_binding(
                function, tuple(map(frozen, input_files.fit(given, specs, function)))
            ),
        )
        for given in input_files.read(inputs, [spec.name for spec in specs], allow_code)
    ]


def _generated(model: Model, function: str, recipe: Recipe) -> list[Sample]:
    graph = model.signature_binding(function).graph

    def rejection(args: Sequence[Array]) -> str | None:
        failure = run_on_tf(graph, args, model.initial).failure
        return f"In {function}: {failure.summary}" if failure else None

    return [
        Sample(label, model.signature_binding(function, tuple(map(frozen, args))))
        for label, args in generation.generate(recipe, graph.arguments, rejection)
    ]


def plan_samples(
    model: Model,
    functions: Sequence[str],
    named: bool,
    inputs: Path | None,
    recipe: Recipe,
    allow_code: bool,
) -> tuple[dict[str, list[Sample]], dict[str, str]]:
    """The samples of each function, and why any other is left out.

    One that the user `named` is never left out: that is an error, and so is leaving out all.
    """
    signed = [name for name in functions if model.fixed_signature(name) is not None]
    known = [[s.name for s in model.signature_binding(name).graph.arguments] for name in signed]
    for flag, table in (("--shape", recipe.shapes), ("--range", recipe.ranges)):
        for key in table:
            if key and not any(input_files.find_name(key, names) for names in known):
                raise UsageError(
                    f"{flag}: {unknown('input', key, (n for ns in known for n in ns))}"
                )
    samples, left_out = {}, {}
    for name in functions:
        try:
            if inputs:
                samples[name] = _given(model, name, inputs, allow_code)
            elif name in signed:
                samples[name] = _generated(model, name, recipe)
            else:
                raise UsageError(f"{name} has no input_signature. Give it one, or pass --inputs.")
        except UsageError as error:
            left_out[name] = str(error)
    if left_out and (named or not samples):
        raise UsageError(next(iter(left_out.values())))
    return samples, left_out
