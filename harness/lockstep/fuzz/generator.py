"""Builds a random program one statement at a time, running each on TensorFlow as it goes.

So the real shapes, types and values are known at every step. A statement that TensorFlow refuses,
or whose inputs leave the op's range, is dropped, and the program is valid by construction.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dtype_name
from lockstep.corpus.ops import FIXED_TYPES, INPUT_NAME
from lockstep.fuzz import catalogue, values
from lockstep.fuzz.catalogue import DTYPES, MAX_VALUES, Choices, FuzzOp, Shape, kind_of
from lockstep.fuzz.programs import (
    ARGUMENT,
    CONSTANT,
    NAMES,
    VALUE_NAME,
    VARIABLE,
    Program,
    Statement,
)
from lockstep.fuzz.steering import Experience, features_of, pair_feature
from lockstep.model.runtime import to_array, to_tensor

MIN_OPS, MAX_OPS = 2, 50

MEAN_RISK = 0.15
"""About the share of programs that may be refused for an op which is new to the backend."""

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


@dataclass(eq=False)
class Value:
    text: str
    """Its name, or the expression that computes it."""
    array: Array
    op: str = ""
    """The op that gives it. Empty for an input."""

    @property
    def dtype(self) -> str:
        return dtype_name(self.array.dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape


@dataclass(frozen=True)
class Trial:
    """An expression that TensorFlow has run, and that may become a statement."""

    expression: str
    results: Sequence[Array]
    ops: tuple[str, ...]
    features: tuple[str, ...]


class Builder:
    def __init__(
        self,
        random: Random,
        experience: Experience,
        on_trial: Callable[[int], None] = lambda _: None,
        fatal: Collection[int] = (),
    ) -> None:
        """`on_trial` gets each trial's number before TensorFlow runs it. Those in `fatal` are known
        to end the process. They are not run, and become `fatal_programs` instead."""
        self.random, self._experience = random, experience
        self._on_trial, self._fatal, self._trials = on_trial, fatal, 0
        pairs = (f.removeprefix("pair:") for f in experience.counts if "&" in f)
        self._paired = {op for pair in pairs for op in pair.split("&")}
        self.fatal_programs: list[Program] = []
        self.most_values, self.largest = MAX_VALUES, values.LARGEST
        self.dtype = self._new_dtype()
        self._may_be_empty = random.random() < 0.07 * experience.chance(["shape:empty"]) ** 0.25
        self._constant_share = random.choice((0.0, 0.3, 0.3, 0.7))
        self._tensors: dict[str, Any] = dict(NAMES)
        self._inputs: dict[str, Array] = {}
        self._statements: list[Statement] = []
        self._values: list[Value] = []
        self._unused: list[Value] = []
        self._risk_left = random.expovariate(1 / MEAN_RISK)
        self._constants: set[str] = set()
        """The values that a compiler can work out without running anything."""
        self._ops_in_pairs: dict[str, None] = {}
        """The ops so far that have been at fault together with some other."""

    @property
    def size(self) -> int:
        return sum(len(statement.ops) for statement in self._statements)

    def program(self) -> Program:
        """It returns every value that nothing uses, and a few that are used too."""
        results = [value for value in self._values if value.op]
        outputs = [v.text for v in results if v in self._unused or self.random.random() < 0.12]
        return self._program(self._statements, outputs)

    def _program(self, statements: Sequence[Statement], outputs: Sequence[str]) -> Program:
        read = {name for statement in statements for name in statement.reads}
        inputs = {name: array for name, array in self._inputs.items() if name in read}
        return Program(inputs, list(statements), outputs)

    def grow(self, size: int) -> None:
        """Adds statements until the program has about this many ops, and no more."""
        steps = self._add_op, self._add_chain, self._add_control_flow, self._add_gradient
        for _ in range(12 * size):
            if (room := size - self.size) <= 0:
                break
            weights = (80, 10 * (room > 4), 2 * (room > 4), 3 * (room > 3), 2)
            self.random.choices([*steps, self._add_update], weights)[0](self._pick_value(), room)

    def _keeps(self, features: Iterable[str]) -> bool:
        return self.random.random() < self._experience.chance(features)

    def _new_dtype(self) -> str:
        weights = [n * self._experience.chance([f"type:{d}"]) ** 0.5 for d, n in DTYPES.items()]
        return self.random.choices(list(DTYPES), weights)[0]

    def new_input(self, array: Array, kind: str = "") -> Value:
        if not kind and self.random.random() < self._constant_share and self._inputs:
            kind = CONSTANT if self.random.random() < 0.75 else VARIABLE
        name = f"{kind or ARGUMENT}{len(self._inputs)}"
        self._inputs[name], self._tensors[name] = array, to_tensor(array)
        if kind != VARIABLE:
            return Value(name, array)
        self._tensors[name] = tf.Variable(self._tensors[name])
        return Value(f"{name}.read_value()", array)

    def _fresh(self, shape: Shape, dtype: str, rule: Any = None, kind: str = "") -> Value:
        return self.new_input(values.new_values(self.random, shape, dtype, rule), kind)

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

    def _operand(self, shape: Shape, dtype: str, rule: Any) -> Value:
        alike = [value for value in self._values if value.shape == shape and value.dtype == dtype]
        if alike and self.random.random() < 0.55:
            if values.is_within((shared := self.random.choice(alike)).array, rule):
                return shared
        return self._fresh(shape, dtype, rule)

    def attempt(self, expression: str, ops: Sequence[str], features: Sequence[str]) -> Trial | None:
        """Runs an expression, unless the steering or TensorFlow refuses it."""
        features = [*features, *self._experience.first_uses(features)]
        # One refusal wastes a whole program, so each has only a few ops that may be refused.
        if self._experience.risk(features) > self._risk_left:
            return None
        together = (pair_feature(a, b, False) for a in self._ops_in_pairs for b in ops)
        if not self._keeps([*features, *together]):
            return None
        self._trials += 1
        if self._trials in self._fatal:
            self._keep_fatal(Statement(expression, {"v": ()}, tuple(ops), tuple(features)))
            return None
        self._on_trial(self._trials)
        # TensorFlow's Python code refuses bad arguments with errors of many classes.
        with contextlib.suppress(Exception):
            found = tf.nest.flatten(eval(expression, self._tensors))
            arrays = [to_array(tf.convert_to_tensor(tensor)) for tensor in found]
            if 0 < len(arrays) <= 8 and all(
                values.is_usable(array, self._may_be_empty, self.most_values, self.largest)
                for array in arrays
            ):
                return Trial(expression, arrays, tuple(ops), tuple(features))
        return None

    def _keep_fatal(self, statement: Statement) -> None:
        names = {name: ARGUMENT + "0" + name[1:] for name in statement.reads if name[0] == "v"}
        inputs = {
            names.get(n, n): to_array(tf.convert_to_tensor(self._tensors[n]))
            for n in statement.reads
        }
        text = VALUE_NAME.sub(lambda found: names.get(found[0], found[0]), statement.expression)
        own = Statement(text, {"v0": None}, statement.ops, statement.features)
        self.fatal_programs.append(Program(inputs, [own], ["v0"]))

    def add(self, trial: Trial) -> list[Value]:
        first = sum(len(statement.results) for statement in self._statements)
        results = [Value(f"v{first + n}", a, trial.ops[-1]) for n, a in enumerate(trial.results)]
        shapes = {value.text: value.shape for value in results}
        reads = VALUE_NAME.findall(trial.expression)
        is_constant = all(
            name[0] in (CONSTANT, VARIABLE) or name in self._constants for name in reads
        )
        self._constants.update(shapes if is_constant else ())
        proves = not is_constant and all(value.array.size for value in results)
        statement = Statement(trial.expression, shapes, trial.ops, trial.features, proves)
        self._statements.append(statement)
        self._risk_left = max(0, self._risk_left - self._experience.risk(trial.features))
        self._ops_in_pairs.update((op, None) for op in trial.ops if op in self._paired)
        self._tensors.update((value.text, to_tensor(value.array)) for value in results)
        self._unused = [*(v for v in self._unused if v.text not in statement.reads), *results]
        known = {value.text for value in self._values}
        fresh = [n for n in statement.reads if n[0] in (ARGUMENT, CONSTANT) and n not in known]
        self._values += [*(Value(n, self._inputs[n]) for n in dict.fromkeys(fresh)), *results]
        return results

    def try_op(self, op: FuzzOp, value: Value) -> Trial | None:
        """The op with this value as one of its inputs, as that value is."""
        rules, random = op.op.ranges, self.random
        names = [
            n for n in op.inputs_for(value.dtype) if values.is_within(value.array, rules.get(n))
        ]
        if not names:
            return None
        name = names[0] if random.random() < 0.7 else random.choice(names)
        if (shapes := op.shapes_around(random, name, value.shape)) is None:
            return None
        if max(map(math.prod, shapes.values())) > self.most_values:
            return None
        own = self.dtype if op.inputs_for(self.dtype) else op.op.dtypes[0]
        dtype = own if name in FIXED_TYPES else value.dtype
        try:
            call = op.call(random, shapes)
        except ValueError:
            return None
        if dtype.startswith("uint"):  # TensorFlow 2.22 aborts on a negative literal for uint32.
            call = re.sub(r"(?<=[ (])-(?=\d)", "", call)
        used, operands = INPUT_NAME.findall(call), {name: value}
        for other in (n for n in shapes if n != name and n in used):
            rule = rules.get(other)
            if other == "i" and isinstance(rule, list) and value.shape and random.random() < 0.5:
                rule = rule[0], max(rule[0], min(rule[1], min(value.shape) - 1))
            operands[other] = self._operand(shapes[other], FIXED_TYPES.get(other, dtype), rule)
        typed = [v.dtype for n, v in operands.items() if n not in FIXED_TYPES] or op.op.dtypes[:1]
        features = features_of(op.op.name, typed, [v.shape for v in operands.values()])
        features += [pair_feature(v.op, op.op.name, True) for v in operands.values() if v.op]
        if op.is_elementwise and len({v.shape for v in operands.values()}) > 1:
            features.append(f"op shape:{op.op.name} broadcast")
        # A cast's type is in its call.
        features += [
            f"op type:{op.op.name} to {d}" for d in DTYPES if f"tf.{d})" in call and op.forms
        ]
        text = INPUT_NAME.sub(lambda found: operands[found[0]].text, call)
        return self.attempt(text, [op.op.name], features) if name in used else None

    def _candidates(self, value: Value) -> list[FuzzOp]:
        """A few ops that may follow this value: first those that have never followed its op."""
        drawn, tried = self._draw(value.dtype, 40), self._experience.has_tried
        new = [op for op in drawn if not tried(pair_feature(value.op, op.op.name, True))]
        return [*new[: 5 * bool(value.op)], *drawn[:3]]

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
        if not values.is_within(value.array, rule) and kind_of(value.dtype) == "float":
            name, text = "clip_by_value", f"tf.clip_by_value({value.text}, {rule[0]}, {rule[1]})"
        elif rank and rank != len(value.shape) and not op.is_elementwise:
            shape = Choices(self.random).regrouped(value.shape, rank)
            name, text = "reshape", f"tf.reshape({value.text}, {shape})"
        else:
            return None
        features = features_of(name, [value.dtype], [value.shape])
        trial = self.attempt(text, [name], [*features, pair_feature(value.op, name, True)])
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


def generate(builder: Builder, index: int) -> Program:
    """A campaign's first programs are small, while it learns what the backend refuses."""
    most = min(MAX_OPS, 10 + index)
    builder.grow(max(MIN_OPS, round(builder.random.triangular(MIN_OPS - 1, most, 0.7 * most))))
    return builder.program()
