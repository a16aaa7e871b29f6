"""A program that grows one statement at a time, each of which TensorFlow runs at once.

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

from lockstep.arrays import Array, dtype_name, dtype_named, frozen, is_inexact, widen
from lockstep.corpus.calls import RANGE, draw
from lockstep.corpus.ops import FIXED_TYPES, INPUT_NAME
from lockstep.fuzz.catalogue import DTYPES, MAX_VALUES, FuzzOp, Shape
from lockstep.fuzz.programs import (
    ARGUMENT,
    CONSTANT,
    NAMES,
    VALUE_NAME,
    VARIABLE,
    Program,
    Statement,
)
from lockstep.fuzz.steering import Experience, features_of, feeding_features, pair_feature
from lockstep.sources.tensorflow.runtime import to_array, to_tensor

MEAN_RISK = 0.15
"""About the share of programs that may be refused for an op which is new to the backend."""

LARGEST = 1e4
"""Results stay finite and below this, so that later ops do not overflow, even in float16."""


def new_values(random: Random, shape: Shape, dtype: str, rule: Any = None) -> Array:
    """`rule` is an input's range in the corpus, if it has one."""
    numbers, kind = np.random.default_rng(random.getrandbits(64)), dtype_named(dtype)
    size, style = math.prod(shape), random.random()
    if isinstance(rule, str) or dtype == "bool":
        return frozen(draw(numbers, rule or RANGE, size, kind).reshape(shape))
    if not is_inexact(kind) and style > 0.7:
        # Values with the top bit set show where a sign is extended, or is not.
        limits = np.iinfo(kind)
        low, high = rule or (limits.min, limits.max)
        low, high = max(math.ceil(low), limits.min), min(math.floor(high), limits.max)
        return frozen(numbers.integers(low, high, shape, kind, endpoint=True))
    low, high = rule or RANGE
    if high - low > 2 * (RANGE[1] - RANGE[0]) and random.random() < 0.8:
        low, high = max(low, RANGE[0]), min(high, RANGE[1])
    if is_inexact(kind):
        low, high = max(low, -LARGEST), min(high, LARGEST)
    values = draw(numbers, (low, high), size, kind)
    special = [n for n in (0, 1, 1, -1, 2, 0.5) if low <= n <= high and (n >= 0 or dtype[0] != "u")]
    if style < 0.1 and special:  # Compilers simplify a product with ones, or a sum with zeros.
        values = np.full(size, random.choice(special)).astype(kind)
    elif style < 0.25 and is_inexact(kind):  # Halves give ties, zeros, and exact results.
        halves = np.round(widen(values) * 2) / 2 + 0
        values = np.where((halves.real >= low) & (halves.real <= high), halves, values).astype(kind)
    return frozen(values.reshape(shape))


def is_within(array: Array, rule: Any) -> bool:
    if rule is None or not array.size:
        return True
    if rule == "permutation":
        return bool(np.array_equal(np.sort(array, axis=None), np.arange(array.size)))
    real = widen(array).real
    return not isinstance(rule, str) and bool(rule[0] <= real.min() and real.max() <= rule[1])


def is_usable(array: Array, may_be_empty: bool, most_values: int, largest: float) -> bool:
    """TensorFlow seldom documents what an op does with NaN or an infinity, so none is kept."""
    if array.size > most_values or array.ndim > 6 or array.dtype == object:
        return False
    if not array.size:
        return may_be_empty
    return not is_inexact(array.dtype) or bool(np.abs(widen(array)).max() < largest)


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


class Draft:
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
        self.most_values, self.largest = MAX_VALUES, LARGEST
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
        return self.new_input(new_values(self.random, shape, dtype, rule), kind)

    def _operand(self, shape: Shape, dtype: str, rule: Any) -> Value:
        alike = [value for value in self._values if value.shape == shape and value.dtype == dtype]
        if alike and self.random.random() < 0.55:
            if is_within((shared := self.random.choice(alike)).array, rule):
                return shared
        return self._fresh(shape, dtype, rule)

    def attempt(
        self, expression: str, ops: Sequence[str], features: Sequence[str], is_users: bool = False
    ) -> Trial | None:
        """Runs an expression, unless the steering or TensorFlow refuses it.

        An op of the user's model is what they came to test, so it is not held back for being new,
        or for the failures of other ops in its type.
        """
        features = [*features, *([] if is_users else self._experience.first_uses(features))]
        # One refusal wastes a whole program, so each has only a few ops that may be refused.
        if self._experience.risk(features) > self._risk_left:
            return None
        together = (pair_feature(a, b, False) for a in self._ops_in_pairs for b in ops)
        own = [f for f in features if not is_users or f.startswith(("op", "pair"))]
        if not self._keeps([*own, *together]):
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
                is_usable(array, self._may_be_empty, self.most_values, self.largest)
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
        names = [n for n in op.inputs_for(value.dtype) if is_within(value.array, rules.get(n))]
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
        features += [
            f for v in operands.values() if v.op for f in feeding_features(v.op, op.op.name)
        ]
        if op.is_elementwise and len({v.shape for v in operands.values()}) > 1:
            features.append(f"op shape:{op.op.name} broadcast")
        # A cast's type is in its call.
        features += [
            f"op type:{op.op.name} to {d}" for d in DTYPES if f"tf.{d})" in call and op.forms
        ]
        text = INPUT_NAME.sub(lambda found: operands[found[0]].text, call)
        trial = self.attempt(text, [op.op.name], features) if name in used else None
        if trial and op.has_windows and 0 in trial.results[0].shape[1:]:
            return None
        return trial
