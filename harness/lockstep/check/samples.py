"""Decides which functions are checked, and on which inputs."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, frozen
from lockstep.backends.client import client_for
from lockstep.backends.interface import Program
from lockstep.backends.recorded import Pack
from lockstep.backends.registry import BackendSpec
from lockstep.check import generation, input_files
from lockstep.check.coverage import Variety
from lockstep.check.datasets import Dataset
from lockstep.check.generation import Ranges, Recipe
from lockstep.check.request import CANDIDATE, REFERENCE, CheckRequest
from lockstep.check.searching import Search
from lockstep.compare.quality import FEW_VALUES
from lockstep.engine.session import Session
from lockstep.errors import UsageError, unknown
from lockstep.model import converted_files, files, input_roles
from lockstep.model.graph import Graph
from lockstep.model.input_roles import Indices, Roles
from lockstep.model.seeding import seeded
from lockstep.model.stablehlo_ops import kinds_of
from lockstep.model.tracing import Binding, Model
from lockstep.outcome import Failure
from lockstep.record.call import Call
from lockstep.settings import Settings
from lockstep.settings.options import words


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


def open_model(
    request: CheckRequest, specs: Mapping[str, BackendSpec], settings: Settings
) -> tuple[Model, Sequence[str]]:
    """The model, and the functions that the user named or else those that it serves."""
    named = words(request.functions)

    def load(served_only: bool) -> Model:
        if request.is_converted:
            return Model.build("model", lambda: _types_of(specs[REFERENCE], settings), ())
        tensors = {key: words(getattr(request, key)) for key in ("input_names", "output_names")}
        with seeded(0):
            root = files.load_model(
                request.model,
                request.allow_code,
                words(request.tags) or None,
                served_only=served_only,
                **tensors,
            )
        return Model.build("model", lambda: root, ())

    model = load(served_only=True) if request.is_on_disk else Model.of(request.model)
    if request.is_on_disk and not model.functions.keys() >= set(named):
        model = load(served_only=False)
    for name in named:
        model.require(name)
    return model, named or model.served


def _types_of(spec: BackendSpec, settings: Settings) -> Any:
    """A module with the functions of the converted file that this backend runs."""
    client, path = client_for(spec), Path(spec.options["file"])
    if isinstance(failure := client.status(settings.backend_timeout), Failure):
        raise UsageError(failure.summary)
    facts = client.describe(Program("", (), ()), settings.backend_timeout)
    if not facts:
        raise UsageError(f"Cannot read the inputs and outputs of {path}. Convert it again.")
    functions = facts["functions"].items()
    types = {name: [[*map(Spec.from_json, side)] for side in sides] for name, sides in functions}
    return converted_files.module_with_types(path, types)


def _first_call(session: Session, graph: Graph, args: Sequence[Array]) -> Call:
    return Call(graph, tuple(args), session.model.initial, session.model.initial)


def _find_roles(session: Session, graph: Graph, args: Sequence[Array]) -> Roles | None:
    """`None` if TensorFlow cannot run the function op by op on these arguments."""
    if graph.has_no_ops:
        ranges = _facts(session, graph, REFERENCE).get("index_ranges", ())
        tables = ((s.name, own) for s, own in zip(graph.arguments, ranges, strict=False) if own)
        return Roles(
            {(name, None): Indices(own[0], own[1], "a table in the file") for name, own in tables}
        )
    has_integers = any(value.dtype.kind in "iu" for value in args)
    if not has_integers and kinds_of(graph).isdisjoint(input_roles.INDEXING):
        return Roles()
    if any(hasattr(owner, "insert") for owner in graph.resources.values()):
        return Roles()  # The run could change the table.
    call, reference = _first_call(session, graph, args), session.reference
    found = session.in_tensorflow(input_roles.find_roles, call, reference, call.values(reference))
    return None if isinstance(found, Failure) else found


def _dependence(
    session: Session, graph: Graph, args: Sequence[Array]
) -> Sequence[Sequence[int]] | None:
    """For each output, the arguments that it is computed from. `None` if that cannot be found."""
    call, reference = _first_call(session, graph, args), session.reference
    if not args:
        return [[] for _ in graph.outputs]
    if graph.has_no_ops:
        answer = session.inspect([call], reference, {"question": "dependence"})
        return None if isinstance(answer, Failure) else answer[0]["inputs"]
    values = call.values(reference)
    found = session.in_tensorflow(input_roles.find_dependence, call, reference, values)
    return None if isinstance(found, Failure) else found


def _facts(session: Session, graph: Graph, backend: str) -> Mapping[str, Any]:
    unused = (np.zeros(()),) * len(graph.arguments)
    plan = session.plan(_first_call(session, graph, unused), backend)
    return {} if isinstance(plan, Failure) else session.describe(backend, plan)


def _stated_ranges(session: Session, graph: Graph) -> Ranges:
    """The real values that a quantised candidate can take, for each input."""
    if CANDIDATE not in session.backends:
        return {}
    facts = _facts(session, graph, CANDIDATE)
    pairs = zip(graph.arguments, facts.get("input_ranges", ()), strict=False)
    return {spec.name: (found[0], found[1]) for spec, found in pairs if found}


def _given(session: Session, function: str, dataset: Dataset, limit: int | None) -> Samples:
    model = session.model
    if model.fixed_signature(function) is None:
        names = inspect.signature(model.functions[function].python_function).parameters
        stream = dataset.stream([Spec(name, "float32", None) for name in names], {})
        items = (
            Sample(g.origin, model.bind_arrays(function, g.positional, g.named))
            for g in stream.calls
        )
    else:
        graph = model.signature_binding(function).graph
        stream = dataset.stream(graph.arguments, _stated_ranges(session, graph))
        items = (
            _sample(model, function, g.origin, input_files.fit(g, graph.arguments, function))
            for g in stream.calls
        )
    first = next(items)
    roles = _find_roles(session, first.binding.graph, first.binding.args) or Roles()
    count = stream.count and min(stream.count, limit or stream.count)
    return Samples(
        itertools.islice(itertools.chain([first], items), limit), count, roles, stream.describe
    )


def _recorded(session: Session, function: str, pack: Pack) -> Samples:
    model, entries = session.model, pack.samples(function)
    items = (_sample(model, function, entry["label"], pack.inputs(entry)) for entry in entries)
    first = next(items)
    roles = _find_roles(session, first.binding.graph, first.binding.args) or Roles()
    graph, is_generated = first.binding.graph, pack.manifest["seed"] is not None
    variety = Variety(list(graph.outputs))

    def untested() -> str:
        if is_generated and variety.unchanged and variety.count > 1:
            sources = _dependence(session, graph, first.binding.args) or ()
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
    session: Session, function: str, recipe: Recipe, searches: bool, is_count_stated: bool
) -> Samples:
    model, graph = session.model, session.model.signature_binding(function).graph

    def rejection(args: Sequence[Array]) -> str | None:
        """A crash or a hang is no rejection: the check itself will report it."""
        call = _first_call(session, graph, args)
        failure = session.run_on_tf(call, session.reference).failure
        return f"In {function}: {failure.summary}" if failure and failure.error else None

    generator = generation.Generator(
        recipe,
        graph.arguments,
        rejection,
        lambda args: _find_roles(session, graph, args),
        _stated_ranges(session, graph),
    )
    if searches and not is_count_stated:
        generator.reach_all_of_each_table()

    def run(args: Sequence[Array]) -> Sequence[Array] | None:
        reference = session.reference
        outcome = session.run(_first_call(session, graph, args), [reference]).outcomes[reference]
        return None if outcome.failure else outcome.outputs

    variety, has_padding = Variety(list(graph.outputs)), "NotEqual" in kinds_of(graph)
    dependence = functools.partial(_dependence, session, graph)
    search = Search(generator, graph.arguments, variety, run, dependence, has_padding)
    items = (_sample(model, function, *own) for own in (search if searches else generator))
    return Samples(
        itertools.chain([next(items)], items),
        None if recipe.edge_values else generator.recipe.samples,
        generator.roles,
        lambda: generator.choices,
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
    signed = [name for name in functions if model.fixed_signature(name) is not None]
    if least > 1 and request.inputs is None and CANDIDATE in session.backends:
        graphs = (model.signature_binding(name).graph for name in signed)
        is_quantised = any(_facts(session, graph, CANDIDATE).get("scheme") for graph in graphs)
        least = FEW_VALUES if is_quantised else least
    count = request.samples or max([least, *map(len, shapes.values())])
    recipe = Recipe(seed, count, shapes, ranges, request.edge_values)
    dataset = None if request.inputs is None else Dataset(request, len(functions) > 1)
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
            if dataset:
                samples[name] = _given(session, name, dataset, request.samples)
            elif name in signed:
                samples[name] = _generated(session, name, recipe, least > 1, bool(request.samples))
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
