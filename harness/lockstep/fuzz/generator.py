"""Chooses what a program gets next: an op, a chain, control flow, a gradient or an update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.fuzz import catalogue
from lockstep.fuzz.catalogue import Choices, FuzzOp, Shape, kind_of
from lockstep.fuzz.draft import Draft, Trial, Value, is_within
from lockstep.fuzz.programs import (
    ARGUMENT,
    CONSTANT,
    VARIABLE,
    Program,
)
from lockstep.fuzz.steering import ENOUGH_TRIES, features_of, feeding_features, pair_feature
from lockstep.sources.tensorflow.runtime import to_tensor

MIN_OPS, MAX_OPS = 2, 50

_PARAMETER = "t"
"""The name of the value that a loop's body, a branch or a differentiated function takes."""

_CONTROL_FLOW = (
    "tf.cond({test}, lambda: ({f})({v}), lambda: {v})",
    "tf.cond({test}, lambda: ({f})({v}), lambda: ({g})({v}))",
    "tf.while_loop(lambda n, t: n < {count}, lambda n, t: (n + 1, ({f})(t)), (0, {v}))[1]",
    "tf.while_loop(lambda n, t, u: n < {count}, lambda n, t, u: (n + 1, ({f})(u), t), "
    "(0, {v}, ({g})({v})))[1:]",
    "tf.switch_case({count}, [lambda: {v}, lambda: ({f})({v}), lambda: ({g})({v})])",
)
_UPDATES = (
    "{w}.assign({v})",
    "{w}.assign_add({v})",
    "{w}.assign_sub({v})",
    "[{w}.read_value(), {w}.assign({v})][0]",
    "{w}.scatter_nd_update([[0]], {v}[-1:])",
    "{w}.scatter_nd_add([[0], [0]], tf.concat([{v}[:1], {v}[-1:]], 0))",
    "{w}[-1].assign({v}[0])",
    "{w}.assign({v}).sparse_read([0, 0])",
)


class Builder(Draft):
    def grow(self, size: int) -> None:
        """Adds statements until the program has about this many ops, and no more."""
        steps = self._add_op, self._add_pair, self._add_chain, self._add_control_flow
        for _ in range(12 * size):
            if (room := size - self.size) <= 0:
                break
            weights = (80, 20 * (room > 1), 10 * (room > 4), 2 * (room > 4), 3 * (room > 3), 2)
            step = self.random.choices([*steps, self._add_gradient, self._add_update], weights)[0]
            step(self._pick_value(), room)

    def _start(self, shape: Shape, dtype: str, rule: Any = None) -> Value:
        """An input for a chain of ops to start from. It is seldom constant, as all would fold."""
        if self._may_be_empty and shape and self.random.random() < 0.5:
            at = self.random.randrange(len(shape))
            shape = (*shape[:at], 0, *shape[at + 1 :])
        return self._fresh(shape, dtype, rule, ARGUMENT * (self.random.random() < 0.8))

    def _pick_value(self) -> Value | None:
        """What the next op takes. `None` gives it a new input."""
        chance = self.random.random()
        # Ops on a tensor of equal values show little.
        varied = [
            v for v in self._unused[-3:] if v.array.size < 2 or np.any(v.array != v.array.flat[0])
        ]
        if varied and chance < 0.72:
            return varied[-1] if chance < 0.55 else self.random.choice(varied)
        return self.random.choice(self._values) if self._values and chance < 0.88 else None

    def _candidates(self, value: Value) -> list[FuzzOp]:
        """A few ops that may follow this value: first those that have seldom followed its op."""
        drawn, common = self._draw(value.dtype, 40), catalogue.common_ops()
        offered = [op for op in drawn if value.op and not self._tries(value.op, op)]
        if any(op.op.name == value.op for op in common) and self.random.random() < 0.7:
            taking = [op for op in common if op.inputs_for(value.dtype)]
            tries = {
                op: self._tries(value.op, op) for op in self.random.sample(taking, len(taking))
            }
            offered[:0] = sorted(
                (op for op in tries if tries[op] < ENOUGH_TRIES), key=tries.__getitem__
            )
        return [*offered[:8], *drawn[:3]]

    def _tries(self, first: str, second: FuzzOp) -> int:
        """A pair that has been at fault needs no more."""
        pair = pair_feature(first, second.op.name, True)
        return ENOUGH_TRIES if pair in self._experience.counts else self._experience.tries(pair)

    def _add_pair(self, _: Value | None, room: int) -> None:
        """Two common ops that have seldom been tried in turn, on an input that suits the second."""
        pairs = [tuple(self.random.choices(catalogue.common_ops(), k=2)) for _ in range(24)]
        tries = {pair: self._tries(pair[0].op.name, pair[1]) for pair in pairs}
        for first, second in sorted(tries, key=tries.__getitem__):
            names = [op.inputs_for(self.dtype) for op in (first, second)]
            if all(names) and tries[first, second] < ENOUGH_TRIES:
                is_free = first.is_elementwise or first.op.group == "shape"
                op, name = (second, names[1][0]) if is_free else (first, names[0][0])
                rule = first.op.ranges.get(names[0][0]) or second.op.ranges.get(names[1][0])
                start = self._start(op.new_shape(self.random, name), self.dtype, rule)
                if value := self._apply(first, start, 1):
                    self._apply(second, value, 1)
                return

    def _draw(self, dtype: str, count: int) -> list[FuzzOp]:
        """Ops that the backend refuses in this type are mostly left out here, which saves time."""
        drawn, chance = catalogue.draw_ops(self.random, dtype, count), self._experience.chance
        kept = [op for op in drawn if chance(features_of(op.op.name, [dtype], [])) > 0.02]
        return kept if kept and self.random.random() < 0.9 else drawn

    def _add_op(self, value: Value | None, room: int) -> None:
        if value is None:
            self.dtype = self.dtype if self.random.random() < 0.85 else self._new_dtype()
            self._apply(self._draw(self.dtype, 4)[0], None, room)
        elif room > 1 and self.random.random() < 0.25:
            self._apply(self._candidates(value)[0], value, room)
        elif trial := next(
            filter(None, (self.try_op(op, value) for op in self._candidates(value))), None
        ):
            self.add(trial)

    def _apply(self, op: FuzzOp, value: Value | None, room: int) -> Value | None:
        """Adds this op: on a new input, on the value, or on the value after one op that fits it."""
        dtype = value.dtype if value else self.dtype
        if not (names := op.inputs_for(dtype)) or not self._keeps(
            features_of(op.op.name, [dtype], [])
        ):
            return None
        rule = op.op.ranges.get(names[0])
        for attempt in range(3):
            given = value or self._start(op.new_shape(self.random, names[0]), dtype, rule)
            if trial := self.try_op(op, given):
                return self.add(trial)[0]
            if value and not attempt and room > 1:
                value = (
                    self._fitted(value, rule, len(op.new_shape(self.random, names[0])), op) or value
                )
        return None

    def _fitted(self, value: Value, rule: Any, rank: int, op: FuzzOp) -> Value | None:
        is_float = kind_of(value.dtype) == "float"
        if is_float and isinstance(rule, list | tuple) and not is_within(value.array, rule):
            name, text = "clip_by_value", f"tf.clip_by_value({value.text}, {rule[0]}, {rule[1]})"
        elif rank and rank != len(value.shape) and not op.is_elementwise:
            shape = Choices(self.random).regrouped(value.shape, rank)
            name, text = "reshape", f"tf.reshape({value.text}, {shape})"
        else:
            return None
        features = features_of(name, [value.dtype], [value.shape])
        trial = self.attempt(text, [name], [*features, *feeding_features(value.op, name)])
        return self.add(trial)[0] if trial else None

    def _add_chain(self, value: Value | None, room: int) -> None:
        end, share = self.size + room, self._constant_share
        # Most rewrites need their other operands to be constants.
        self._constant_share = self.random.choice((share, 0.9))
        value = value if self.random.random() < 0.5 else None
        for choices in self.random.choice(catalogue.chains()):
            if self.size >= end or not (
                value := self._apply(self.random.choice(choices), value, end - self.size)
            ):
                break
        self._constant_share = share

    def similar(self, value: Value) -> Trial | None:
        """One op whose result has this value's type and shape, and that takes any values."""
        for op in (op for op in self._draw(value.dtype, 14) if not op.op.ranges):
            trial = self.try_op(op, value)
            if trial and [(a.dtype, a.shape) for a in trial.results] == [
                (value.array.dtype, value.shape)
            ]:
                return trial
        return None

    def _function(self, value: Value, length: int, keeps_type: bool) -> Trial | None:
        """A lambda of one parameter, which applies up to this many ops to it."""
        self._tensors[_PARAMETER] = to_tensor(value.array)
        current, ops, features = Value(_PARAMETER, value.array), list[str](), list[str]()
        for _ in range(length):
            tries = (self.try_op(op, current) for op in self._candidates(current))
            trial = self.similar(current) if keeps_type else next(filter(None, tries), None)
            # A list, or a gradient, cannot be the input of the next op as it stands.
            if (
                not trial
                or len(trial.results) > 1
                or trial.expression.startswith(
                    ("grad", "[", "tuple", "tf.unstack", "tf.split", "tf.meshgrid")
                )
            ):
                break
            current = Value(f"({trial.expression})", trial.results[0], trial.ops[-1])
            ops, features = [*ops, *trial.ops], [*features, *trial.features]
        text = f"lambda {_PARAMETER}: {current.text[1:-1]}"
        return Trial(text, [current.array], tuple(ops), tuple(features)) if ops else None

    def _add_control_flow(self, value: Value | None, room: int) -> None:
        form = self.random.choice(_CONTROL_FLOW)
        f = value and self._function(value, self.random.randint(1, 3), True)
        g = value and f and (self._function(value, 1, True) if "{g}" in form else f)
        if value and f and g:
            count = self.new_input(
                np.array(self.random.randint(0, 3), np.int32),
                self.random.choice((ARGUMENT, CONSTANT)),
            )
            test = f"{count.text} > {self.random.randint(0, 2)}"
            text = form.format(
                v=value.text, f=f.expression, g=g.expression, count=count.text, test=test
            )
            self._add_around(form[3:].partition("(")[0], value, text, [f] if g is f else [f, g])

    def _add_gradient(self, value: Value | None, room: int) -> None:
        if value and kind_of(value.dtype) == "float":
            if f := self._function(value, self.random.randint(1, 3), False):
                self._add_around("gradient", value, f"grad({f.expression}, {value.text})", [f])

    def _add_around(self, name: str, value: Value, text: str, parts: Sequence[Trial]) -> None:
        """The inner ops count under names of their own, as `erf` may run and its gradient not."""
        inner = [op for part in parts for op in part.ops]
        named = [name, *(f"{op} in {name}" for op in inner)]
        features = [f for op in named for f in features_of(op, [value.dtype], [value.shape])]
        if trial := self.attempt(text, [*inner, name], list(dict.fromkeys(features))):
            self.add(trial)

    def _add_update(self, value: Value | None, room: int) -> None:
        if not value:
            return
        form = self.random.choice(_UPDATES)
        name = f"update {_UPDATES.index(form)}"
        variable = self._fresh(value.shape, value.dtype, kind=VARIABLE)
        text = form.format(w=variable.text.partition(".")[0], v=value.text)
        if trial := self.attempt(text, [name], features_of(name, [value.dtype], [value.shape])):
            self.add(trial)

    def grow_anyway(self, size: int) -> None:
        """As `grow`. If steering turns down every op as too risky, it takes more risk."""
        for _ in range(10):
            self.grow(size)
            if self.size:
                return
            self._risk_left += 0.5


def generate(builder: Builder, index: int) -> Program:
    """A campaign's first programs are small, while it learns what the backend refuses."""
    most = min(MAX_OPS, 10 + index)
    builder.grow_anyway(
        max(MIN_OPS, round(builder.random.triangular(MIN_OPS - 1, most, 0.7 * most)))
    )
    return builder.program()
