"""Fits a model's inputs and outputs to those of a file, where only one reading fits.

Inputs are fitted to the file's signature. Outputs are fitted once the reference's are known.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep.arrays import Array, Spec, dtype_name, dtype_named, is_real_float, type_of
from lockstep.backends.interface import Executable, StageError
from lockstep.outcome import Failure, Outcome, Stage

Axes = tuple[int, ...] | None
Shape = Sequence[int | None]

BY_SHAPE = "the file's outputs have other names than the model's, and were matched by their shapes"

MAY_BE_TRANSPOSED = (
    "The shapes would also fit with the channels on another axis. If the file has them there, say "
    "so, as in --transpose {name}={axes}."
)

_MOST_UNNAMED = 6
"""More inputs or outputs than this are matched only by name."""


def refusal(summary: str) -> StageError:
    return StageError(Stage.UNAVAILABLE, summary)


def _key(name: str) -> str:
    """`out["logits"]`, `Logits:0` and `serving_default_logits:0` are all `logits`."""
    words = re.findall(r"\w+", re.sub(r":\d+$", "", name).removeprefix("serving_default_"))
    return str(words[-1]).lower() if words else ""


def match_names(wanted: Sequence[str], names: Sequence[str]) -> list[str] | None:
    """The file's name for each of the model's tensors. Position alone is never trusted."""
    if sorted(wanted) == sorted(names):
        return list(wanted)
    by_key = {_key(name): name for name in names}
    if not len(wanted) == len(names) == len(by_key):
        return None
    stems = [_key(name.partition("[")[0]) for name in wanted]
    numbered = ([f"{stem}_{n}" for n in range(len(names))] for stem in ("output", "input", "args"))
    traced = ["identity", *(f"identity_{n}" for n in range(1, len(names)))]  # A function's results.
    for keys in ([*map(_key, wanted)], stems, *numbered, traced):
        if set(keys) == set(by_key):
            return [by_key[key] for key in keys]
    return list(names) if len(names) == 1 else None


def by_name(
    specs: Sequence[Spec], served: Sequence[str], names: Sequence[str]
) -> list[str | None] | None:
    """The file's name for each of the model's tensors. One side may lack some of the other's.

    `served` are the names that a converter would have given the tensors, where that is known.
    """
    if served and sorted(served) == sorted(names):
        return list(served)
    if (found := match_names([spec.name for spec in specs], names)) is not None:
        return list(found)
    own, by_key = served or [spec.name for spec in specs], {_key(name): name for name in names}
    known = [name if name in names else by_key.get(_key(name)) for name in own]
    count = len({*known} - {None})
    is_whole = count == min(len(specs), len(names)) == len(known) - known.count(None)
    return known if is_whole else None


def unmatched(what: str, names: Sequence[str], own: Sequence[str]) -> str:
    return (
        f"The file's {what} ({', '.join(names)}) cannot be matched by name with the model's "
        f"({', '.join(own)}). Name the function that it was converted from with --functions, or "
        "convert it again with the model's names."
    )


def _moves(rank: int) -> list[tuple[int, ...]]:
    """The channels from last to second, and back."""
    return [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)] * (3 <= rank <= 5)


def _layouts(given: Shape | None, wanted: Shape | None) -> list[Axes]:
    """The best ways to turn one shape into the other. The first axis may differ: apps resize it."""
    if not given or not wanted:
        return [None]
    scores: dict[Axes, int] = {}
    for axes in (None, *_moves(len(given))) if len(given) == len(wanted) else ():
        sizes = zip([given[n] for n in axes or range(len(given))][1:], wanted[1:], strict=True)
        known = [a == b for a, b in sizes if None not in (a, b)]
        if all(known):
            scores[axes] = len(known)
    best = [axes for axes, score in scores.items() if score == max(scores.values())]
    orders = {tuple(n for n in axes if given[n] != 1): axes for axes in best if axes}
    return [None] if None in best else list(orders.values())


def _can_cast(given: str, wanted: str) -> bool:
    kinds = {
        "f" if "float" in name else "i" if re.search("int|bool", name) else name
        for name in (given, wanted)
    }
    return len(kinds) == 1


def _listed(axes: Sequence[int]) -> str:
    return ",".join(map(str, axes))


def _checked(name: str, axes: Sequence[int], rank: int) -> tuple[int, ...]:
    if sorted(axes) != list(range(rank)):
        raise refusal(f"--transpose {name}={_listed(axes)} must name each of its {rank} axes once.")
    return tuple(axes)


def _asking(name: str, options: Sequence[Axes]) -> str:
    flags = " or ".join(f"--transpose {name}={_listed(axes or ())}" for axes in options)
    return f"The file may have the channels of {name} on either of two axes. Say which: {flags}."


def _stated(names: Sequence[str], table: Mapping[str, Sequence[int]]) -> Sequence[int] | None:
    return next((axes for key, axes in table.items() if _key(key) in map(_key, names)), None)


def may_be_transposed(name: str, shape: Shape) -> list[str]:
    """A hint for a mismatch, if moving the channels would leave the shape as it is."""
    is_alike = len(shape) > 2 and len({*shape[1:]}) == 1 and shape[1] not in (None, 1)
    moves = _moves(len(shape))[: bool(is_alike)]
    return [MAY_BE_TRANSPOSED.format(name=name, axes=_listed(axes)) for axes in moves]


@dataclass(frozen=True)
class Fit:
    """How one of the model's inputs becomes one of the file's."""

    name_in_file: str
    axes: Axes = None
    cast_to: str = ""

    def apply(self, value: Array) -> Array:
        value = np.ascontiguousarray(value.transpose(self.axes)) if self.axes else value
        if not self.cast_to:
            return value
        with np.errstate(all="ignore"):
            cast = value.astype(dtype_named(self.cast_to))
        if "float" not in self.cast_to and not np.array_equal(cast, value):
            raise StageError(
                Stage.RUN, f"{self.name_in_file} has values that {self.cast_to} lacks."
            )
        return cast


def fit_inputs(
    wanted: Sequence[Spec],
    served: Sequence[str],
    taken: Sequence[Spec],
    stated: Mapping[str, Sequence[int]],
) -> tuple[list[Fit | None], list[str]]:
    """One for each of the model's inputs, or `None` where the file lacks it. Then what to tell."""
    specs, told = {spec.name: spec for spec in taken}, []
    names = by_name(wanted, served, list(specs))
    if names is None and len(wanted) == len(taken) <= _MOST_UNNAMED:
        orders = [own for own in itertools.permutations(taken) if all(map(_may_fit, wanted, own))]
        exact = [own for own in orders if [s.dtype for s in own] == [s.dtype for s in wanted]]
        if len(orders := exact or orders) == 1:
            names = [spec.name for spec in orders[0]]
            pairs = ", ".join(f"{a.name} as {b}" for a, b in zip(wanted, names, strict=True))
            told.append(f"the file's inputs were matched by their types and shapes: {pairs}")
    if names is None or {*specs} - {*names}:
        raise refusal(unmatched("inputs", list(specs), [spec.name for spec in wanted]))
    fits: list[Fit | None] = []
    for own, name in zip(wanted, names, strict=True):
        if name is None:
            fits.append(None)
            told.append(f"the file has no input {own.name}, and so has one fixed value for it")
            continue
        fits.append(fit := _fit(own, specs[name], _stated([own.name, name], stated)))
        how = [f"transposed to the axes {_listed(fit.axes)}"] if fit.axes else []
        if how := how + [f"cast to {fit.cast_to}"] * bool(fit.cast_to):
            told.append(
                f"the file takes {name} as {specs[name].type}, so it was {' and '.join(how)}"
            )
    return fits, told


def _may_fit(own: Spec, other: Spec) -> bool:
    return _can_cast(own.dtype, other.dtype) and bool(_layouts(own.shape, other.shape))


def _fit(own: Spec, other: Spec, stated: Sequence[int] | None) -> Fit:
    options = _layouts(own.shape, other.shape)
    if stated:
        options = [_checked(own.name, stated, len(own.shape or stated))]
    is_same = own.dtype == other.dtype or ("int8" in own.dtype and other.dtype == "float32")
    if not options or not (is_same or _can_cast(own.dtype, other.dtype)):
        raise refusal(
            f"The file takes {other.name} as {other.type}, and the model takes {own.type}. It was "
            "made from another model or function. For another layout, give --transpose."
        )
    if len(options) > 1:
        raise refusal(_asking(own.name, options))
    return Fit(other.name, options[0], "" if is_same else other.dtype)


class Adapted(Executable):
    """Takes the model's inputs, and gives them to a file as it takes them."""

    def __init__(self, file: Executable, fits: Sequence[Fit | None]) -> None:
        self.file, self.fits = file, fits

    def _given(self, inputs: Sequence[Array]) -> list[Array]:
        return [fit.apply(value) for fit, value in zip(self.fits, inputs, strict=True) if fit]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = self.file.run(self._given(inputs))
        self.notes, self.untested = self.file.notes, self.file.untested
        return outputs

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return self.file.prepare(self._given(inputs))

    def restart(self) -> None:
        self.file.restart()


def _output_layouts(value: Array, right: Array) -> list[Axes]:
    is_alike = value.ndim == right.ndim and value.shape[:1] == right.shape[:1]
    return _layouts(value.shape, right.shape) if is_alike else []


def _order(own: Sequence[Array], right: Sequence[Array]) -> Sequence[int] | None:
    def fits(at: int, other: Array) -> bool:
        names = dtype_name(own[at].dtype), dtype_name(other.dtype)
        return _can_cast(*names) and bool(_output_layouts(own[at], other))

    orders = itertools.permutations(range(len(own))) if len(own) <= _MOST_UNNAMED else ()
    found = [order for order in orders if all(map(fits, order, right))]
    return found[0] if len(found) == 1 else None


def with_outputs_fitted(
    outcome: Outcome,
    right: Sequence[Array],
    paths: Sequence[str],
    stated: Mapping[str, Sequence[int]],
) -> Outcome:
    """A file's outputs in the order, the layouts and the types of the reference's."""
    own, told, hints, outputs, places = outcome.outputs, list[str](), list[str](), [], []
    try:
        order = _order(own, right) if BY_SHAPE in outcome.cautions else range(len(own))
        if order is None:
            raise refusal(unmatched("outputs", [*map(type_of, own)], paths))
        for at, wanted, path in zip(order, right, paths, strict=True):
            value, options = own[at], _output_layouts(own[at], wanted) or [None]
            if axes := _stated([path], stated):
                options = [_checked(_key(path), axes, value.ndim)]
            if len(options) > 1:
                raise refusal(_asking(_key(path), options))
            places.append((at, axes := options[0]))
            outputs.append(found := as_given(value, axes, wanted))
            hints += [] if axes else may_be_transposed(_key(path), value.shape)
            if axes or found.dtype != value.dtype:
                told.append(
                    f"the file gives {path} as {type_of(value)}, which was read as {type_of(found)}"
                )
    except StageError as error:
        return Outcome(failure=Failure(error.stage, str(error)))
    return replace(
        outcome,
        outputs=tuple(outputs),
        places=tuple(places),
        cautions=(*outcome.cautions, *told),
        known_limits=(*outcome.known_limits, *hints[:1]),
    )


def as_given(value: Array, axes: Axes, right: Array) -> Array:
    """An integer that the reference's type cannot hold keeps its own type, and so is a mismatch."""
    value = np.ascontiguousarray(value.transpose(axes)) if axes else value
    if value.dtype == right.dtype or not _can_cast(
        dtype_name(value.dtype), dtype_name(right.dtype)
    ):
        return value
    with np.errstate(all="ignore"):
        cast = value.astype(right.dtype)
    return cast if is_real_float(value.dtype) or np.array_equal(cast, value) else value
