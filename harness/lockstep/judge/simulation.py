"""Runs a program in float64, with the rounding of its real types simulated or with its ties tipped.

The two never mix. In a run with rounding, every decision gets the inputs that it had with none, so
no tie can widen an allowance. In a run that tips ties, nothing rounds.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, DType, dot, is_inexact, same_bits, wide_type, widen
from lockstep.compare.precision import chunks, precision
from lockstep.ir import rules
from lockstep.ir.interpreter import OutOfSteps
from lockstep.ir.ops import Op, Tensor, Trait, Variable
from lockstep.ir.program import Program, Values
from lockstep.ir.rules import BETWEEN_TWO, Decision, Kind, Rule, Use
from lockstep.judge import limits, quirks, residuals, ties
from lockstep.judge.evidence import Cause, Exact
from lockstep.judge.float64 import Evaluator
from lockstep.judge.noise import Kernels, Noise, aligned_like, roundoff_of

Rounded = Mapping[int, Array | bool]
"""For some slots, which of their values were rounded. A fused kernel may use those unrounded."""

_DIVISIONS = Decision.QUOTIENT, Decision.REMAINDER


def typical_errors(
    program: Program, values: Values, run: Exact, rounded: Rounded, kernels: Kernels, numbers: range
) -> tuple[dict[str, Array], dict[str, float]]:
    """What a good kernel's rounding does, in the simulated runs with these numbers.

    Returns the sums of the squares of each float value's errors, and of each tensor's slopes.
    """
    floats = {p: residuals.components(v) for p, v in run.results.items() if is_inexact(v.dtype)}
    squares = {path: np.zeros(value.size) for path, value in floats.items()}
    slopes, simulator = dict.fromkeys(floats, 0.0), _Simulator(program, values, run, rounded)
    with np.errstate(all="ignore"):
        for number in numbers:
            results = simulator.with_rounding(Noise(number, kernels))
            for path in results.keys() & floats.keys():
                moved, along, power = residuals.components(results.pop(path)), 0.0, 0.0
                for part in chunks(moved.size):
                    e, y = residuals.errors(moved, floats[path], part)
                    squares[path][part] += e * e
                    along, power = along + dot(e, y), power + dot(y, y)
                slopes[path] += (along / power) ** 2 if 0 < power < math.inf else 0
    return squares, slopes


def worst_errors(
    program: Program, values: Values, run: Exact, rounded: Rounded, kernels: Kernels, numbers: range
) -> dict[str, Array]:
    """For each value, the furthest that the poorest honest kernels move it in these runs."""
    simulator = _Simulator(program, values, run, rounded)
    furthest = {p: np.zeros(v.shape) for p, v in run.results.items() if v.dtype.kind != "O"}
    with np.errstate(all="ignore"):
        for number in numbers:
            results = simulator.with_rounding(Noise(number, kernels))
            for path in results.keys() & furthest.keys():
                sides = results.pop(path).reshape(-1), run.results[path].reshape(-1)
                moved = furthest[path].reshape(-1)
                for part in chunks(moved.size):
                    distance = np.abs(widen(sides[0][part]) - widen(sides[1][part]))
                    moved[part] = np.maximum(moved[part], np.nan_to_num(distance, nan=0, posinf=0))
    return furthest


def follow_ties(
    program: Program,
    values: Values,
    run: Exact,
    rounded: Rounded,
    kernels: Kernels,
    path: str,
    actual: Array,
    allowed: Array,
    share: float,
) -> ties.Followed:
    """See `Runs.follow_ties`."""
    simulator, exact = _Simulator(program, values, run, rounded), run.results[path]
    rooms, reach = simulator.rooms(kernels)
    allowed, inexact = np.broadcast_to(allowed, exact.size), is_inexact(actual.dtype)
    size = residuals.own_size(exact, actual.dtype) if inexact else None

    def allowance(where: Array, tipped: Array) -> Array:
        if not size:
            return np.zeros(())
        tipped = np.nan_to_num(tipped)
        once = precision(actual.dtype).eps / 2 * np.abs(tipped)
        is_tipped = tipped != exact.reshape(-1)[where]
        own = is_tipped * (share * size(slice(None), tipped) + once)
        return np.asarray(np.maximum(allowed[where], own))

    found = ties.follow(
        actual, exact, lambda tip: simulator.tipped(tip, rooms).get(path), allowance
    )
    return dataclasses.replace(found, reach=reach)


class _Simulator(Evaluator):
    def __init__(self, program: Program, values: Values, run: Exact, rounded: Rounded) -> None:
        super().__init__(program, values)
        self._exact, self._rounded = run, rounded
        self._widened_inputs: dict[int, Array] = {}
        self._counts: dict[Op, tuple[list[Any], Array]] = {}
        self._sum_errors: dict[Op, Array] = {}
        """For each sum with a large operand that runs once. Noise hardly changes its error."""
        self._summed, self._repeated = set[Op](), set[Op]()
        """The sums of the current run so far, and those that a run has met twice."""
        self._noisy_input: Array | None = None
        """What the latest decision would have been made on, had it got its noisy inputs."""

    def _can_tip(self, op: Op) -> bool:
        rule = op.rule
        is_open = rule.decision is Decision.OPEN or not op.input_types
        return not is_open and op.decides and is_inexact(op.input_types[rule.deciding[0]])

    @functools.cached_property
    def _decisions(self) -> list[tuple[Op, list[Tensor]]]:
        """Each decision of the run with no rounding, in order, with its inputs."""
        found = []

        def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            if self._can_tip(op):
                found.append((op, inputs))
            return self.execute(op, inputs)

        deciding = {Cause.DECISION, Cause.OPEN_DECISION}
        if any(causes.keys() & deciding for causes in self._exact.causes.values()):
            self.results(watch, self._exact)
        return found

    def _recorded(self, number: int, op: Op, inputs: list[Tensor]) -> list[Tensor] | None:
        """The exact inputs of the decision with this number, if the run has kept to its course."""
        own, exact = self._decisions[number] if number < len(self._decisions) else (None, [])
        pairs = zip(exact, inputs, strict=True)
        is_same = own is op and all(a.array.shape == b.array.shape for a, b in pairs)
        return exact if is_same else None

    def _deciding(self, op: Op, inputs: Sequence[Tensor], noise: Noise | None = None) -> Array:
        """The one value that a decision is made on."""
        rule = op.rule
        x, *others = (inputs[index].array for index in rule.deciding)
        if rule.decision in BETWEEN_TWO:
            return np.asarray(x - others[0])
        dtype, share = (
            op.input_types[0],
            1 if noise and noise.worst else limits.TYPICAL_SHARE,
        )
        if rule.decision in _DIVISIONS:  # A whole quotient has no error.
            quotient = np.asarray(x / others[0])
            noisy = noise.add(quotient, share * 2 * np.abs(quotient), dtype) if noise else quotient
            return np.where(np.fmod(x, others[0]) == 0, quotient, noisy)
        if noise and rule.decision is Decision.GRID:
            ends = np.abs(self.execute(op, list(inputs))[0].array).max(initial=0)
            return noise.add(x, share * rules.INPUT_ERROR * (np.abs(x) + ends), dtype)
        return x

    def decided_on(self, op: Op, inputs: list[Tensor]) -> Sequence[Array]:
        if op.rule.decision is Decision.QUOTIENT and self._noisy_input is not None:
            return [self._noisy_input]
        return super().decided_on(op, inputs)

    def with_rounding(
        self, noise: Noise, watch: Callable[[int, Array], None] | None = None
    ) -> dict[str, Array]:
        """`watch` is told how far rounding moved the value that each decision is made on. With it,
        the run ends at the last decision, and has no results."""
        numbers, _ = itertools.count(), self._decisions
        self._summed.clear()

        def apply(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            self._noisy_input = None
            if not self._can_tip(op):
                return self._round(op, inputs, noise)
            if not (exact := self._recorded(number := next(numbers), op, inputs)):
                return self._round(op, inputs, noise)
            rule = op.rule
            if watch or rule.decision is Decision.QUOTIENT:
                self._noisy_input = self._deciding(op, inputs, noise)
            if watch:
                moved = np.abs(self._noisy_input - self._deciding(op, exact))
                watch(number, np.nan_to_num(moved, nan=0, posinf=0))
                if number == len(self._decisions) - 1:
                    raise OutOfSteps
            fixed = [exact[n] if n in rule.deciding else x for n, x in enumerate(inputs)]
            if rule.decision is Decision.REMAINDER:
                (x, y), (noisy_x, noisy_y) = ([t.array for t in side] for side in (exact, inputs))
                quotient = np.rint((x - self.execute(op, exact)[0].array) / y)
                moved = (noisy_x - x) - quotient * (noisy_y - y)
                moved = np.where(np.isfinite(moved), moved, 0)
                return [Tensor(self._round(op, exact, noise)[0].array + moved)]
            if rule.decision is Decision.RANKING:  # Only the indices jump.
                return [*self.execute(op, inputs)[:-1], self.execute(op, fixed)[-1]]
            if rule.decision in (Decision.GRID, Decision.QUOTIENT):
                return self._round(op, fixed, noise, may_nudge=False)
            return self._round(op, fixed, noise)

        given = {}
        for n, where in self._rounded.items():
            if (value := self._values[n]) is not None and is_inexact(value.dtype):
                wide = self._widened_inputs.get(n)
                wide = self._widened_inputs[n] = widen(value) if wide is None else wide
                noisy = noise.round(wide, value.dtype)
                given[n] = noisy if where is True else np.where(where, noisy, wide)
        return self.results(apply, self._exact, given)

    def rooms(self, kernels: Kernels) -> tuple[dict[int, Array], float]:
        """How far rounding can move what each decision is made on. Also the most that this is for
        any decision, as a share of the size of its inputs."""
        count = limits.WORST_RUNS[1] if kernels.poorest else limits.TYPICAL_RUNS
        rooms: dict[int, Array] = {}

        def watch(number: int, moved: Array) -> None:
            if kernels.poorest:
                rooms[number] = np.maximum(rooms.get(number, 0), limits.POOREST_MARGIN * moved)
            else:
                rooms[number] = np.hypot(
                    rooms.get(number, 0), limits.TIE_DEVIATIONS * moved / count**0.5
                )

        with np.errstate(all="ignore"):
            for number in range(count):
                self.with_rounding(Noise(number, kernels), watch)
            reach = 0.0
            for number, room in rooms.items():
                op, inputs = self._decisions[number]
                rule = op.rule
                sides = [inputs[n].array for n in rule.deciding]
                sides = [self._deciding(op, inputs)] if rule.decision in _DIVISIONS else sides
                size = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in sides)
                if size and room.size:
                    reach = max(reach, float(np.median(room) / size))
        return rooms, reach

    def tipped(self, tip: ties.Tip, rooms: dict[int, Array]) -> dict[str, Array]:
        numbers = itertools.count()

        def apply(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            self._noisy_input = None
            if not self._can_tip(op):
                return self.execute(op, inputs)
            if not self._recorded(number := next(numbers), op, inputs) or number not in rooms:
                return self.execute(op, inputs)
            return self._tip(op, inputs, tip, number, rooms[number])

        def changes(number: int) -> bool:
            op, inputs = self._decisions[number]
            sides = self.execute(op, inputs), self._tip(op, inputs, tip, number, rooms[number])
            return not all(same_bits(a.array, b.array) for a, b in zip(*sides, strict=True))

        # Most calls have no tie at all, and the decisions alone show that.
        return self.results(apply, self._exact) if any(map(changes, rooms)) else self._exact.results

    def _tip(
        self, op: Op, inputs: list[Tensor], tip: ties.Tip, number: int, room: Array
    ) -> list[Tensor]:
        rule, value = op.rule, self._deciding(op, inputs)
        moved = tip.moved(rule, number, value, room)
        outputs, given = self.execute(op, inputs), list(inputs)
        if rule.decision in _DIVISIONS and rule.step:
            steps = np.where(np.isfinite(value), rule.step(moved), 0)
            x, y = (tensor.array for tensor in inputs)
            answer = steps if rule.decision is Decision.QUOTIENT else x - steps * y
            keeps = (moved == value) | ~np.isfinite(value) | ~np.isfinite(answer)
            before = outputs[0].array
            keeps |= np.abs(answer - before) < (1 if answer is steps else np.abs(y)) / 2
            return [Tensor(np.where(keeps, before, answer))]
        if rule.decision in BETWEEN_TWO:
            x, y = (tensor.array for tensor in inputs[:2])
            moved = np.where((moved == value) | ~np.isfinite(value), x, y + moved)
        given[rule.deciding[0]] = Tensor(moved)
        tipped = self.execute(op, given)
        return [*outputs[:-1], tipped[-1]] if rule.decision is Decision.RANKING else tipped

    def _round(
        self, op: Op, inputs: list[Tensor], noise: Noise, may_nudge: bool = True
    ) -> list[Tensor]:
        rule = op.rule
        if rule.kind is Kind.MOVEMENT:
            return self.execute(op, inputs)
        if any(isinstance(tensor.value, Variable) for tensor in inputs):
            return self._round_update(op, inputs, noise)
        if not any(map(is_inexact, op.output_types)):
            return self.execute(op, inputs)
        is_nudged = may_nudge and rule.backward_error and noise.worst
        outputs = list(
            self._execute_near(op, inputs, noise) if is_nudged else self.execute(op, inputs)
        )
        floats = [tensor.array for tensor in inputs if tensor.is_inexact]
        widens = (
            rule is rules.CAST
            and floats
            and op.input_types[0].itemsize < op.output_types[0].itemsize
        )
        if widens or rules.scales_exactly(rule, floats):
            return outputs
        if rule is rules.RESIZE and not floats:  # It takes an image of integers too.
            floats = [widen(inputs[0].array)]
        attrs = {**op.attrs, "is_multiplied": Trait.IS_MULTIPLIED in op.traits}
        for index, dtype in enumerate(op.output_types):
            if is_inexact(dtype) and (result := outputs[index].array).size:
                use = Use(floats, result, attrs)
                outputs[index] = self._round_result(op, inputs, use, dtype, noise)
        return outputs

    def _round_result(
        self, op: Op, inputs: list[Tensor], use: Use, dtype: DType, noise: Noise
    ) -> Tensor:
        rule, kernels = op.rule, noise.kernels
        error = self._error(op, inputs, use, dtype, noise)
        is_narrow = wide_type(dtype) != dtype
        is_exact = rule.kind in (Kind.ARITHMETIC, Kind.DIVISION) or (
            rule.is_sum and not error.any()
        )
        is_exact = is_exact and is_narrow
        regroups = quirks.REGROUPED_ADDITIONS in kernels.quirks
        terms = [x.notes.get("terms", 0) for x in inputs] if rule.adds else []
        if any(map(np.any, terms)):
            # An unrounded product, or (a + c) - b for (a - b) + c, errs at the size of its terms.
            coarse = functools.reduce(np.logical_and, map(_is_coarse, (*use.inputs, *terms)))
            error = np.where(coarse, 0, rules.IN_ORDER_DEVIATION * sum(terms))
            is_exact = bool(coarse.all())
        output = Tensor(noise.add(use.result, error, dtype, is_exact))
        if regroups and rule.adds:
            output.notes["terms"] = functools.reduce(np.maximum, [*terms, *map(np.abs, use.inputs)])
        elif kernels.fused and rule.fusable and not is_narrow:
            output.notes["terms"] = use.size
        return output

    def _error(self, op: Op, inputs: list[Tensor], use: Use, dtype: DType, noise: Noise) -> Array:
        """In units of the type's roundoff."""
        rule, (roundoff, gain) = op.rule, roundoff_of(dtype)
        if rule.is_sum:
            (self._repeated if op in self._summed else self._summed).add(op)
            error = None if op in self._repeated else self._sum_errors.get(op)
            if error is None or error.shape != use.result.shape:
                error = self._sum_error(op, inputs, use, dtype, noise)
            if max(x.size for x in use.inputs) >= limits.LARGE_OPERAND:
                self._sum_errors[op] = error
        elif rule.kind is Kind.ARITHMETIC and not (noise.worst or dtype.kind == "c"):
            return np.zeros(())
        elif rule.errs_relatively and dtype.itemsize == 2 and not noise.worst:
            return np.zeros(())  # What a good kernel loses in float32 is nothing in 16 bits.
        else:
            error = rule.error(use) * (1 if noise.worst else limits.TYPICAL_SHARE)
        if not noise.worst:
            return error
        if rule.absorbs and dtype == np.float32:
            error = error + rule.absorbs(use, roundoff) / (gain * roundoff)
        if op in self._counts:
            use = dataclasses.replace(use, attrs={**use.attrs, "terms": self._counts[op][1]})
        lost = quirks.loss_of(noise.kernels.quirks, rule, dtype.name, use, roundoff)
        return np.asarray(error + lost / roundoff)

    def _execute_near(self, op: Op, inputs: list[Tensor], noise: Noise) -> list[Tensor]:
        """Runs an op on slightly wrong inputs."""

        def nudged(tensor: Tensor, dtype: DType) -> Tensor:
            x = tensor.array
            return Tensor(noise.add(x, rules.INPUT_ERROR * np.abs(x), dtype))

        pairs = zip(inputs, op.input_types, strict=True)
        outputs = self.execute(
            op, [nudged(t, dtype) if is_inexact(dtype) else t for t, dtype in pairs]
        )
        if all(np.isfinite(t.array).all() for t in outputs if t.is_inexact):
            return outputs
        # The nudge may have left the op's domain, as with acos(1).
        return [
            Tensor(np.where(np.isfinite(t.array), t.array, clean.array)) if t.is_inexact else t
            for t, clean in zip(outputs, self.execute(op, inputs), strict=True)
        ]

    def _round_update(self, op: Op, inputs: list[Tensor], noise: Noise) -> list[Tensor]:
        """An op that updates variables in place, such as `assign_add` or an optimizer's step."""
        dtype = next(filter(is_inexact, op.input_types), None)
        if dtype is None or op.rule.kind is Kind.RANDOM:
            return self.execute(op, inputs)
        before = {t.value: t.value.array for t in inputs if isinstance(t.value, Variable)}
        outputs = self.execute(op, inputs)
        for variable, old in before.items():
            new = variable.array
            step = rules.FUNCTION.error(Use([], new - old))
            error = np.where(new == old, 0, np.abs(new) + step) if noise.worst else np.zeros(())
            variable.array = np.where(new == old, new, noise.add(new, error, dtype))
        return outputs

    def _sum_error(
        self, op: Op, inputs: list[Tensor], use: Use, dtype: DType, noise: Noise
    ) -> Array:
        if dtype.itemsize == 2 and not noise.worst:
            return np.zeros(())  # A good kernel adds in float32, and rounds once.

        def on(change: Callable[[Array], Array]) -> Array:
            changed = [Tensor(change(t.array)) if t.is_inexact else t for t in inputs]
            return np.abs(self.execute(op, changed)[0].array)

        rule: Rule = op.rule
        squares = on(lambda x: np.multiply(x, x.conj(), out=aligned_like(x)))
        terms = rule.averages and rule.averages(use)
        if terms:
            squares, count = squares / terms, np.asarray(terms)
        elif rule is rules.MATMUL:
            flipped = op.attrs.get("transpose_a") or op.attrs.get("adj_x")
            count = np.asarray(float(use.inputs[0].shape[-2 if flipped else -1]))
        else:
            shapes = [use.result.shape, *(value.shape for value in use.inputs)]
            if op not in self._counts or self._counts[op][0] != shapes:
                count = on(np.ones_like)
                self._counts[op] = shapes, count if np.ptp(count) else np.asarray(count.max())
            count = self._counts[op][1]
        roundoff, gain = roundoff_of(dtype)
        if noise.worst:
            error = rules.sum_error(use.size, squares, count, roundoff, gain)
        else:
            error = rules.IN_ORDER_DEVIATION * rules.in_order_error(use.result, squares, count)
        exact = rules.sums_exactly(use.inputs, squares * (terms or 1) ** 2, count, roundoff)
        # An average still has its division.
        return np.where(exact, rules.DIVIDE.error(use) if terms and noise.worst else 0, error)


def _is_coarse(value: Array | int) -> Array:
    """Whether each is a small multiple of 1/256. Float32 adds a few such exactly, in any order."""
    scaled = np.multiply(value, 256)
    return np.asarray((scaled == np.round(scaled)) & (np.abs(scaled) <= 2**20))
