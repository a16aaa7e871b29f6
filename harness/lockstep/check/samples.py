"""Decides which functions are checked, and on which inputs."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, frozen
from lockstep.check import generation, input_files
from lockstep.check.generation import Recipe
from lockstep.check.input_files import Given
from lockstep.check.request import CheckRequest
from lockstep.engine.session import Session
from lockstep.errors import UsageError, unknown
from lockstep.model import files
from lockstep.model.seeding import seeded
from lockstep.model.tracing import Binding, Model
from lockstep.record.call import Call
from lockstep.settings.options import words


@dataclass(frozen=True)
class Sample:
    label: str
    binding: Binding


def open_model(request: CheckRequest) -> tuple[Model, Sequence[str]]:
    """The model, and the functions that the user named or else all that are not mere wrappers."""
    root = request.model
    if request.is_on_disk:
        with seeded(0):
            root = files.load_model(root, request.allow_code, words(request.tags) or None)
    model = Model.build("model", lambda: root, ()) if request.is_on_disk else Model.of(root)
    for name in (named := words(request.functions)):
        model.require(name)
    wrappers = getattr(root, files.DUPLICATES, ())
    return model, named or [name for name in model.functions if name not in wrappers]


def _in_memory(inputs: Any) -> list[Given]:
    """A list holds one item for each call: an array, a tuple of them, or a dict by input name."""
    is_one_call = isinstance(inputs, Mapping | tuple) or hasattr(inputs, "__array__")
    if not is_one_call and not isinstance(inputs, Iterable):
        raise UsageError(f"inputs takes a path, an array, a dict or a list, not {inputs!r:.60}.")
    calls = [
        Given(f"sample {number}", item)
        if isinstance(item, Mapping)
        else Given(
            f"sample {number}",
            {},
            item if isinstance(item, tuple) or _holds_arrays(item) else [item],
        )
        for number, item in enumerate([inputs] if is_one_call else inputs, 1)
    ]
    if not calls:
        raise UsageError("inputs holds no sample.")
    return calls


def _holds_arrays(item: Any) -> bool:
    return isinstance(item, list) and all(getattr(part, "ndim", 0) for part in item)


def _given(
    model: Model, function: str, inputs: Path | list[Given], allow_code: bool
) -> list[Sample]:
    def read(names: Sequence[str]) -> list[Given]:
        return input_files.read(inputs, names, allow_code) if isinstance(inputs, Path) else inputs

    if model.fixed_signature(function) is None:
        names = list(inspect.signature(model.functions[function].python_function).parameters)
        return [
            Sample(g.origin, model.bind_arrays(function, g.positional, g.named))
            for g in read(names)
        ]
    specs = model.signature_binding(function).graph.arguments
    return [
        _sample(model, function, given.origin, input_files.fit(given, specs, function))
        for given in read([spec.name for spec in specs])
    ]


def _sample(model: Model, function: str, label: str, args: Sequence[Array]) -> Sample:
    # A view, so that the user's own array stays writable.
    return Sample(label, model.signature_binding(function, tuple(frozen(a.view()) for a in args)))


def _generated(session: Session, function: str, recipe: Recipe) -> list[Sample]:
    model, graph = session.model, session.model.signature_binding(function).graph

    def rejection(args: Sequence[Array]) -> str | None:
        """A crash or a hang is no rejection: the check itself will report it."""
        call = Call(graph, tuple(args), model.initial, model.initial)
        failure = session.run_on_tf(call, session.reference).failure
        return f"In {function}: {failure.summary}" if failure and failure.error else None

    drawn = generation.generate(recipe, graph.arguments, rejection)
    return [_sample(model, function, label, args) for label, args in drawn]


def plan_samples(
    session: Session, functions: Sequence[str], request: CheckRequest, seed: int, least: int = 2
) -> tuple[dict[str, list[Sample]], dict[str, str]]:
    """The samples of each function, and why any other is left out.

    It is an error to leave out a function that the user named, or all of them. `least` is how many
    samples to generate if neither `samples` nor `shape` asks for more.
    """
    model, inputs = session.model, request.inputs
    shapes, ranges = generation.parse_shapes(request.shape), generation.parse_ranges(request.range)
    count = request.samples or max([least, *map(len, shapes.values())])
    recipe = Recipe(seed, count, shapes, ranges, request.edge_values)
    if inputs is not None:
        inputs = Path(inputs) if isinstance(inputs, str | os.PathLike) else _in_memory(inputs)
    signed = [name for name in functions if model.fixed_signature(name) is not None]
    known = [[s.name for s in model.signature_binding(name).graph.arguments] for name in signed]
    for flag, table in (("--shape", shapes), ("--range", ranges)):
        for key in table:
            if key and not any(input_files.find_name(key, names) for names in known):
                raise UsageError(
                    f"{flag}: {unknown('input', key, (n for ns in known for n in ns))}"
                )
    samples, left_out = {}, {}
    for name in functions:
        try:
            if inputs is not None:
                samples[name] = _given(model, name, inputs, request.allow_code)
            elif name in signed:
                samples[name] = _generated(session, name, recipe)
            else:
                raise UsageError(f"{name} has no input_signature. Give it one, or pass --inputs.")
        except UsageError as error:
            left_out[name] = str(error)
    if left_out and (request.functions or not samples):
        raise UsageError(next(iter(left_out.values())))
    return samples, left_out
