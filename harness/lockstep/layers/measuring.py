"""Measures each layer of a file against the reference, on one sample."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.arrays import Array
from lockstep.ir import rules
from lockstep.ir.ops import ProgramError
from lockstep.ir.trace import Step, Value
from lockstep.layers import causes
from lockstep.layers.causes import Cause, Kind
from lockstep.layers.matching import Match, Matcher, plain_name, powers
from lockstep.layers.network import Network, Weight, held
from lockstep.layers.reference_values import ReferenceValue
from lockstep.store import Arrays

EFFECT_SECONDS = 30.0
"""Each layer's effect takes a run of the rest of the file. The likeliest layers go first."""

_EXPLAINED = 40
"""How many layers, those of the largest effect, get their causes looked for."""

_MOVES = rules.MOVE, rules.RESHAPE, rules.TRANSPOSE, rules.CAST

_NEGLIGIBLE = 1e-11
"""A ratio of noise to signal that float32's own rounding reaches."""


@dataclass
class Row:
    """One value of the file that matches one of the reference's. Every error is a mean square."""

    key: Value
    tensor: str
    op: str
    steps: Sequence[int]
    """The reference's values that it does the work of, by their places. Its own match is last."""
    earlier_ops: int
    matrices: int
    """How many of its steps take a matrix of weights."""
    only_moves: bool
    signal: float
    noise: float
    local_noise: float
    effects: Sequence[float] = ()
    causes: Sequence[Cause] = ()
    keep_float: Sequence[str] = ()
    range_from: Value | None = None

    @property
    def ratio(self) -> float:
        return self.local_noise / self.signal if self.signal else np.inf if self.local_noise else 0


@dataclass
class Measured:
    rows: list[Row] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    matrices: int = 0
    """How many of all the file's steps take a matrix of weights."""
    may_be_wrong: bool = False
    """Whether any layer has weights that differ from the model's, or lacks an op."""


View = Callable[[Mapping[Value, Array]], Sequence[Array]]
"""From the file's values, the outputs that are judged."""


def measure_layers(
    file: Network,
    inputs: Sequence[Array],
    references: Sequence[ReferenceValue],
    outputs: Mapping[Value, Match],
    view: View,
    only_weights: bool = False,
) -> Measured:
    with np.errstate(all="ignore"):
        given = file, inputs, references, outputs, view
        # A quick look clears most files. It accuses none, as a name may have misled it.
        if only_weights and not (found := _Measurer(*given, True).measure(True)).may_be_wrong:
            return found
        return _Measurer(*given, False).measure(only_weights)


class _Measurer:
    def __init__(
        self,
        file: Network,
        inputs: Sequence[Array],
        references: Sequence[ReferenceValue],
        outputs: Mapping[Value, Match],
        view: View,
        is_quick: bool,
    ) -> None:
        self._file, self._inputs, self._references, self._view = file, inputs, references, view
        self._exact, stated = file.in_float(), file.as_stated()
        given = dict(zip(file.inputs, map(held, inputs), strict=True))
        matcher = Matcher(stated, references, given, outputs)
        self._built_up = file.run_all(inputs)
        matcher.match(stated.run_all(inputs) if file.on_runtime else self._built_up, is_quick)
        self._matches, self._known = matcher.matches, matcher.known
        self._taken = {match.index for match in self._matches.values()}
        self._rounded = Arrays(
            (key, file.ranges[key].rounded(self._known[key])) for key in self._known
        )

    def _has_matrix(self, step: Step) -> bool:
        return any(own.value.squeeze().ndim > 1 for own in self._file.weights_of(step))

    def _row(self, key: Value, error: Array) -> Row:
        steps = self._file.steps_for(key, self._known)
        products = [step for step in steps if self._has_matrix(step)]
        rounding = [step for step in steps if step.op.rule not in _MOVES]
        own = sorted(n for n in self._reference_steps(key) if self._is_own(n, key))
        signal, noise = powers(self._known[key], self._built_up[key])
        return Row(
            key,
            self._file.name_of(key),
            (products or rounding or steps)[-1].op.type,
            own,
            len(steps) - 1,
            len(products),
            not (products or rounding),
            signal,
            noise,
            _mean_square(error),
        )

    def measure(self, only_weights: bool) -> Measured:
        file, built_up = self._file, self._built_up
        keys = [key for key in file.producers if key in self._matches]
        keys = [key for key in keys if built_up[key].shape == self._known[key].shape]
        keys = [key for key in keys if built_up[key].dtype.kind in "fiub"]
        errors = Arrays((key, self._own_error(key, file)) for key in keys)
        rows = {key: self._row(key, errors[key]) for key in keys}
        of_weights = {key: self._weight_causes(key, rows[key].ratio) for key in keys}
        suspects = {key for key in keys if any(cause.is_far_off for cause in of_weights[key])}
        may_be_wrong = any(
            c.kind is Kind.WEIGHTS for own in of_weights.values() for c in own
        ) or any(
            self._missing_op(key, self._known[key] + errors[key], rows[key].ratio) for key in keys
        )
        order = sorted(suspects if only_weights else keys, key=lambda key: -rows[key].ratio)
        self._add_effects(
            rows, errors, sorted(order, key=lambda key: key not in suspects), suspects
        )
        signals = [powers(v, v)[0] for v in self._view({**built_up, **self._known})]

        def size(key: Value) -> float:
            pairs = zip(rows[key].effects, signals, strict=False)
            return max((noise / own for noise, own in pairs if own), default=rows[key].ratio)

        largest = [] if only_weights else sorted(keys, key=size, reverse=True)[:_EXPLAINED]
        for key in {*largest, *suspects}:
            rows[key].causes = self._causes(key, errors[key], rows[key].ratio)
        for key, row in rows.items():
            row.keep_float, row.range_from = self._to_keep_float(key), self._range_source(key)
        floats = (key for key in file.producers if built_up[key].dtype.kind == "f")
        unmatched = [file.name_of(key) for key in floats if key not in rows]
        matrices = sum(map(self._has_matrix, file.steps))
        return Measured(list(rows.values()), unmatched, matrices, may_be_wrong)

    def _own_error(self, key: Value, file: Network) -> Array:
        """A layer rounds its inputs as the layers before it did. That error is theirs."""
        known, steps = self._known, file.steps_for(key, self._known)
        try:
            value = file.compute(key, known)
            error = np.subtract(value, known[key], dtype=float)
        except (ProgramError, ValueError):  # It takes the model's values in no shape that fits.
            return np.full(known[key].shape, np.inf)
        if any(
            file.ranges[k].step for step in steps for k in file.takes[step] if k in self._matches
        ):
            theirs = self._exact.compute(key, self._rounded), self._exact.compute(key, known)
            error -= np.nan_to_num(np.subtract(*theirs, dtype=float), posinf=0, neginf=0)
        lacks_nan = np.isnan(known[key]) & ~np.isnan(value)
        return np.where(np.isfinite(known[key]), error, np.where(lacks_nan, np.inf, 0))

    def _add_effects(
        self,
        rows: dict[Value, Row],
        errors: dict[Value, Array],
        keys: Sequence[Value],
        suspects: set[Value],
    ) -> None:
        """How far each layer's own error moves the outputs, with every other layer in float."""
        exact, deadline = self._exact, time.monotonic() + EFFECT_SECONDS
        base = exact.run_all(self._inputs) if keys else {}
        right = self._view(base) if keys else ()
        for key in keys:
            if rows[key].ratio < _NEGLIGIBLE and not self._file.ranges[key].step:
                continue
            if time.monotonic() > deadline and key not in suspects:
                break
            rows[key].effects = [np.inf] * len(right)
            if not np.isfinite(errors[key]).all():
                continue
            # After an earlier fault, the file's own value is no sound place to start from.
            start = base[key] if np.isfinite(base[key]).all() else self._known[key]
            # A variance, say, must not become negative.
            least = min(start.min(initial=0), (self._known[key] + errors[key]).min(initial=0))
            # The file's value may hold the error already, and then only taking it out shows.
            ways = (np.maximum(start + sign * errors[key], least) for sign in (1, -1))
            moved = max(ways, key=lambda way: float(np.nansum(np.abs(way - start))))
            changed = Arrays([(key, np.asarray(moved, start.dtype))])
            try:
                for step in exact.steps if errors[key].any() else ():
                    if not changed.keys().isdisjoint(taken := exact.takes[step]):
                        given = {name: changed.get(name, base[name]) for name in taken}
                        changed.update(exact.results(step, given).items())
                rows[key].effects = [*map(_noise, right, self._view(base | changed))]
            except ProgramError:
                continue

    def _causes(self, key: Value, error: Array, ratio: float) -> list[Cause]:
        file, right = self._file, self._known[key]
        if file.on_runtime and 10 * _mean_square(
            self._own_error(key, file.as_stated())
        ) < _mean_square(error):
            return [Cause(Kind.RUNTIME, "the runtime does not compute what the file states")]
        if (
            not np.isfinite(error).all()
            and np.isfinite(self._exact.compute(key, self._known)).all()
        ):
            ends = max(
                np.abs(self._known.get(own, right)).max()
                for own in (key, *file.takes[file.producers[key]])
            )
            return [
                Cause(Kind.OVERFLOW, f"its values reach {ends:.1e}, which its type cannot hold")
            ]
        if ratio > _NEGLIGIBLE and (clipped := causes.clipped_weights(*self._weights(key))):
            return clipped
        if missing := self._missing_op(key, right + error, ratio):
            return [Cause(Kind.MISSING_OP, missing)]
        steps = file.steps_for(key, self._known)
        found = causes.range_causes(file.ranges[key], right, error)
        for earlier in (step.results[0] for step in steps[:-1] if not found):
            value, tensor = self._exact.compute(earlier, self._known), file.ranges[earlier]
            if (
                tensor.step
                and 100 * powers(value, tensor.rounded(value))[1] > powers(value, value)[0]
            ):
                own = causes.range_causes(tensor, value, tensor.rounded(value) - value)
                found += [
                    Cause(c.kind, f"{c.details} (in {file.name_of(earlier)}, before it)")
                    for c in own
                ]
        differing = self._weight_causes(key, ratio)
        is_wrong = any(cause.kind is Kind.WEIGHTS for cause in differing)
        return differing + [cause for cause in found if not is_wrong or cause.kind is Kind.CLIPPING]

    def _weight_causes(self, key: Value, ratio: float) -> list[Cause]:
        return [] if ratio < _NEGLIGIBLE else causes.weight_causes(*self._weights(key), ratio**0.5)

    def _weights(self, key: Value) -> tuple[list[Weight], list[ReferenceValue]]:
        """Those that a layer takes: in the file, and in the reference."""
        steps = self._file.steps_for(key, self._known)
        used = (self._references[index] for index in self._reference_steps(key))
        own = [weight for step in steps for weight in self._file.weights_of(step)]
        return own, [value for value in used if value.is_weight]

    def _missing_op(self, key: Value, value: Array, ratio: float) -> str:
        match, references = self._matches[key], self._references
        last = references[match.index]
        for index in self._reference_steps(key)[1:]:
            earlier = references[index]
            if not earlier.is_weight and earlier.array.shape == last.array.shape:
                signal, noise = powers(Match(index, match.axes).laid_out(references, value), value)
                if 30 * noise < min(ratio, 10) * signal:
                    given = plain_name(earlier.name)
                    return f"it gives {given}, with no {last.op} after it"
        return ""

    def _is_own(self, index: int, key: Value) -> bool:
        is_others = index in self._taken or not self._references[index].parents
        return index == self._matches[key].index or not (
            is_others or self._references[index].is_weight
        )

    def _reference_steps(self, key: Value) -> list[int]:
        """What the reference computes, and uses, since the matched values before this one."""
        start = self._matches[key].index
        found = [start]
        for index in found:
            if index == start or index not in self._taken:
                found += [n for n in self._references[index].parents if n not in found]
        return found

    def _range_source(self, key: Value) -> Value | None:
        """The next tensor, if this one has its range and only that one's values need it."""
        file, own = self._file, self._file.ranges[key]

        def fills(name: Value) -> bool:
            return name in self._known and 4 * np.ptp(self._known[name]) > own.high - own.low

        if not own.step or not self._known[key].size or fills(key):
            return None
        later = (step.results[0] for step in file.consumers[key])
        return next((k for k in later if file.ranges[k].step == own.step and fills(k)), None)

    def _to_keep_float(self, key: Value) -> list[str]:
        """A tensor stays in float only if the ops that make it and that use it all do."""
        file, found = self._file, [key]
        if not file.ranges[key].step:
            return []
        for name in found:
            for step in (
                file.consumers[name] if file.ranges[name].step == file.ranges[key].step else ()
            ):
                found += [output for output in step.results if output not in found]
        made = [step.results[0] for step in file.steps_for(key, self._known)]
        names = (file.name_of(n) for n in (*made, *found) if file.ranges[n].step)
        return list(dict.fromkeys(names))


def _mean_square(error: Array) -> float:
    return float(powers(np.zeros(error.shape), error)[1])


def _noise(right: Array | None, value: Array | None) -> float:
    if right is None or value is None or right.dtype.kind in "OSU":
        return 0.0
    return float(powers(right, value)[1]) if right.shape == value.shape else np.inf
