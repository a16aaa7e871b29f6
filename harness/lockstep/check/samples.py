"""Decides which functions are checked, and on which inputs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, frozen
from lockstep.backends.recorded import Pack
from lockstep.check import generation, input_files, input_roles
from lockstep.check.coverage import Variety
from lockstep.check.datasets import Dataset
from lockstep.check.file_limits import Limits, in_batches, limits_of
from lockstep.check.generation import Recipe
from lockstep.check.input_roles import Roles
from lockstep.check.open_sizes import Rejection, batch_axes
from lockstep.check.request import CheckRequest
from lockstep.check.searching import Search
from lockstep.compare.quality import FEW_VALUES
from lockstep.errors import UsageError, unknown
from lockstep.ir.models import Binding, Model
from lockstep.ir.ops import Trait
from lockstep.outcome import Failure
from lockstep.record.call import Call
from lockstep.session import Session
from lockstep.settings.options import words
from lockstep.sources import opening


@dataclass(frozen=True)
class Sample:
    label: str
    binding: Binding


@dataclass(frozen=True)
class Samples:
    """A function's samples. They are made as they are asked for, so iterate only once."""

    items: Iterator[Sample]
    count: int | None
    roles: Roles
    chosen: Callable[[], Mapping[str, Any]]
    """For each input, how its values were made."""
    variety: Variety | None = None
    """For generated samples: it takes the reference's outputs for each, before the next is made."""
    untested: Callable[[], str] = str
    """After the last sample: what the samples failed to test."""

    def __iter__(self) -> Iterator[Sample]:
        return self.items


def open_model(request: CheckRequest) -> tuple[Model, Sequence[str]]:
    """The model, and the functions that the user named or else those that it serves."""
    named = words(request.functions)

    def load(served_only: bool) -> Model:
        tensors = {key: words(getattr(request, key)) for key in ("input_names", "output_names")}
        with opening.building(0):
            root = opening.load_model(
                request.model,
                request.allow_code,
                words(request.tags) or None,
                served_only=served_only,
                **tensors,
            )
        return opening.build("model", lambda: root)

    model = load(served_only=True) if request.is_on_disk else opening.model_of(request.model)
    if request.is_on_disk and not model.functions.keys() >= set(named):
        model = load(served_only=False)
    for name in named:
        model.require(name)
    return model, named or model.served


def _find_roles(session: Session, binding: Binding, args: Sequence[Array]) -> Roles | None:
    """`None` if the reference cannot run the function op by op on these arguments."""
    program = binding.program
    if not any(value.dtype.kind in "iu" for value in args) and Trait.INDEXES not in program.traits:
        return Roles()
    if any(hasattr(owner, "insert") for owner in program.resources.values()):
        return Roles()  # The run could change the table.
    source = session.runners.source(session.reference)
    found = source.on_values(input_roles.find_roles, _call(binding, args))
    return None if isinstance(found, Failure) else found


def _call(binding: Binding, args: Sequence[Array]) -> Call:
    return Call.of(replace(binding, args=tuple(args)))


def _dependence(
    session: Session, binding: Binding, args: Sequence[Array]
) -> Sequence[Sequence[int]] | None:
    """For each output, the arguments that it is computed from. `None` if that cannot be found."""
    call, runners = _call(binding, args), session.runners
    if not args:
        return [[] for _ in call.program.outputs]
    found = runners.source(runners.reference).on_values(input_roles.find_dependence, call)
    return None if isinstance(found, Failure) else found


def _given(
    session: Session, function: str, dataset: Dataset, limit: int | None, limits: Limits | None
) -> Samples:
    model = session.model
    if not ((binding := model.signature(function)) and limits):
        names = model.functions[function].parameters
        stream = dataset.stream([Spec(name, "float32", None) for name in names], {})
        items = (
            Sample(g.origin, _bound(model, function, g.positional, g.named)) for g in stream.calls
        )
    else:
        specs = binding.program.arguments
        # A picture is resized to a size that only a file has fixed.
        sized = [
            replace(own, shape=(*spec.shape[:1], *own.shape[1:]))
            if spec.shape and own.shape
            else spec
            for spec, own in zip(specs, limits.specs, strict=True)
        ]
        stream = dataset.stream(sized, limits.ranges)
        fitted = ((g.origin, input_files.fit(g, specs, function)) for g in stream.calls)
        items = (
            _sample(model, function, *own)
            for pair in fitted
            for own in in_batches(*pair, limits.specs)
        )
    first = next(items)
    roles = _find_roles(session, first.binding, first.binding.args) or Roles()
    count = stream.count and min(stream.count, limit or stream.count)
    return Samples(
        itertools.islice(itertools.chain([first], items), limit), count, roles, stream.describe
    )


def _bound(model: Model, function: str, args: Sequence[Any], named: Mapping[str, Any]) -> Binding:
    """For values from a file, and a function with no signature. Floats become float32."""

    def convert(value: Any) -> Array:
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    return model.bind(function, [*map(convert, args)], {k: convert(v) for k, v in named.items()})


def _recorded(session: Session, function: str, pack: Pack) -> Samples:
    model, entries = session.model, pack.samples(function)
    items = (_sample(model, function, entry["label"], pack.inputs(entry)) for entry in entries)
    first = next(items)
    roles = _find_roles(session, first.binding, first.binding.args) or Roles()
    binding, is_generated = first.binding, pack.manifest["seed"] is not None
    variety = Variety(list(binding.program.outputs))

    def untested() -> str:
        if is_generated and variety.unchanged and variety.count > 1:
            sources = _dependence(session, binding, first.binding.args) or ()
            variety.leave_out([number for number, own in enumerate(sources) if not own])
            if unchanged := variety.describe():
                return f"the pack's generated inputs leave {unchanged}. Pack it with --inputs."
        return ""

    return Samples(itertools.chain([first], items), len(entries), roles, dict, variety, untested)


def _sample(model: Model, function: str, label: str, args: Sequence[Array]) -> Sample:
    # A copy, as a generator may fill the same array again.
    return Sample(
        label, model.signature_binding(function, tuple(frozen(np.array(a)) for a in args))
    )


def _generated(
    session: Session,
    function: str,
    recipe: Recipe,
    limits: Limits,
    searches: bool,
    is_count_stated: bool,
) -> Samples:
    model, binding = session.model, session.model.signature_binding(function)

    def rejection(args: Sequence[Array]) -> Rejection | None:
        """A crash or a hang is no rejection: the check itself will report it."""
        source = session.runners.source(session.reference)
        failure = source.run(_call(binding, args)).failure
        return (
            Rejection.of(function, binding.program, failure) if failure and failure.error else None
        )

    for name, value in limits.fixed.items():
        if value is None and not any(
            input_files.find_name(key, [name]) for key in recipe.ranges if key
        ):
            raise UsageError(
                f"The candidate has no input {name}. Give the value that it was fixed at, as in "
                f"--range {name}=1,1, or with --inputs."
            )

    def with_fixed(label: str, args: Sequence[Array]) -> Sample:
        held = (limits.fixed.get(spec.name) for spec in limits.specs)
        own = [x if h is None else h.astype(x.dtype) for x, h in zip(args, held, strict=True)]
        return _sample(model, function, label, own)

    generator = generation.Generator(
        replace(recipe, batch=batch_axes(limits.specs, binding.program.size_names)),
        limits.specs,
        rejection,
        lambda args: _find_roles(session, binding, args),
        limits.ranges,
    )
    if searches and not is_count_stated:
        generator.reach_all_of_each_table()

    def run(args: Sequence[Array]) -> Sequence[Array] | None:
        reference = session.reference
        outcome = session.runners.run(_call(binding, args), [reference]).outcomes[reference]
        return None if outcome.failure else outcome.outputs

    if limits.is_quantised and searches and not is_count_stated:
        generator.count_rows_as_samples(run)
    variety, has_padding = (
        Variety(list(binding.program.outputs)),
        Trait.NOT_EQUAL in binding.program.traits,
    )
    dependence = functools.partial(_dependence, session, binding)
    search = Search(generator, limits.specs, variety, run, dependence, has_padding)
    items = (with_fixed(*own) for own in (search if searches else generator))
    return Samples(
        itertools.chain([next(items)], items),
        None if recipe.edge_values else generator.recipe.samples,
        generator.roles,
        lambda: generator.described,
        variety,
        lambda: search.untested,
    )


def plan_samples(
    session: Session, functions: Sequence[str], request: CheckRequest, seed: int, least: int = 2
) -> tuple[dict[str, Samples], dict[str, str]]:
    """The samples of each function, and why any other is left out.

    It is an error to leave out a function that the user named, or all of them. `least` is how many
    samples to generate if neither `samples` nor `shape` asks for more. If it is more than one,
    further samples are added where those test too little.
    """
    if request.pack:
        return {name: _recorded(session, name, request.pack) for name in functions}, {}
    model = session.model
    shapes, ranges = generation.parse_shapes(request.shape), generation.parse_ranges(request.range)
    signed = [name for name in functions if model.signature(name) is not None]
    limits = {name: limits_of(session, model.signature_binding(name)) for name in signed}
    if least > 1 and any(own.is_quantised for own in limits.values()):
        least = FEW_VALUES
    count = request.samples or max([least, *map(len, shapes.values())])
    recipe = Recipe(seed, count, shapes, ranges, request.edge_values)
    dataset = None if request.inputs is None else Dataset(request, len(functions) > 1)
    known = [[s.name for s in model.signature_binding(name).program.arguments] for name in signed]
    for flag, table in (("--shape", shapes), ("--range", ranges)):
        for key in table:
            if key and not any(input_files.find_name(key, names) for names in known):
                raise UsageError(
                    f"{flag}: {unknown('input', key, (n for ns in known for n in ns))}"
                )
    samples, left_out = {}, {}
    for name in functions:
        try:
            if dataset:
                samples[name] = _given(session, name, dataset, request.samples, limits.get(name))
            elif name in signed:
                samples[name] = _generated(
                    session, name, recipe, limits[name], least > 1, bool(request.samples)
                )
            else:
                raise UsageError(f"{name} has no input_signature. Give it one, or pass --inputs.")
        except UsageError as error:
            left_out[name] = str(error)
    if left_out and (request.functions or not samples):
        raise UsageError(next(iter(left_out.values())))
    return samples, left_out


def for_candidate(samples: dict[str, Samples], request: CheckRequest) -> dict[str, Samples]:
    """With `candidate_function`, only the function that the candidate's is compared with."""
    if not request.candidate_function or len(samples) == 1:
        return samples
    if request.candidate_function not in samples:
        raise UsageError(f"Name the candidate's source with --functions: {', '.join(samples)}.")
    return {request.candidate_function: samples[request.candidate_function]}
