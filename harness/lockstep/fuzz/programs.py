"""A generated program: lines of TensorFlow code, and the values that they start from."""

import functools
import linecache
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from lockstep.arrays import Array, type_of
from lockstep.corpus.calls import FUNCTION, grad
from lockstep.record.call import Call
from lockstep.sources import opening
from lockstep.sources.tensorflow.runtime import to_tensor

FILE_NAME = "program.py"

NAMES = {"tf": tf, "grad": grad}
"""What a statement may use, besides the program's values."""

ARGUMENT, CONSTANT, VARIABLE = "a", "k", "w"
"""The letter that starts the name of each kind of input. A result's name starts with `v`."""

VALUE_NAME = re.compile(r"(?<![\w.\"'/])[akwv]\d+\b")


@dataclass(frozen=True)
class Statement:
    expression: str
    results: Mapping[str, tuple[int, ...] | None]
    """The name and shape of each tensor that it gives."""
    ops: tuple[str, ...]
    """The corpus's names for the ops in it."""
    features: tuple[str, ...]
    """See `steering`."""
    proves_support: bool = True
    """False if a compiler can fold it away, and so accept it with no kernel for its op."""

    @property
    def reads(self) -> list[str]:
        return VALUE_NAME.findall(self.expression)


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Array]
    statements: Sequence[Statement]
    outputs: Sequence[str]

    @functools.cached_property
    def source(self) -> str:
        """For people. Statement n is on line n + 1, which is where `locate` points."""
        lines = [f"{', '.join(s.results) or '_'} = {s.expression}" for s in self.statements]
        kinds = {ARGUMENT: "argument", CONSTANT: "constant", VARIABLE: "variable"}
        lines.append(f"outputs = [{', '.join(self.outputs)}]")
        lines += [f"# {n}: {kinds[n[0]]} {type_of(value)}" for n, value in self.inputs.items()]
        return "".join(f"{line}\n" for line in lines)

    def statement_of(self, op_name: str) -> Statement | None:
        """The statement that made the TensorFlow op of this name."""
        found = re.search(r"(?:^|/)line(\d+)(?:/|$)", op_name)
        return self.statements[int(found[1]) - 1] if found else None

    def trace(self) -> Call:
        """Raises `UsageError` if TensorFlow cannot trace it."""
        linecache.cache[FILE_NAME] = 0, None, self.source.splitlines(True), FILE_NAME
        arguments = {name: value for name, value in self.inputs.items() if name[0] == ARGUMENT}

        def build() -> Any:
            module = tf.Module()
            variables = {
                name: tf.Variable(to_tensor(value))
                for name, value in self.inputs.items()
                if name[0] == VARIABLE
            }
            for name, variable in variables.items():
                setattr(module, name, variable)
            function = tf.function(
                lambda **given: self._run({**variables, **given}), autograph=False
            )
            setattr(module, FUNCTION, function)
            return module

        return Call.of(opening.build("program", build).bind(FUNCTION, (), arguments))

    def _run(self, given: Mapping[str, Any]) -> list[Any]:
        constants = (name for name in self.inputs if name[0] == CONSTANT)
        values = {**NAMES, **given, **{n: tf.constant(self.inputs[n], name=n) for n in constants}}
        for line, statement in enumerate(self.statements, 1):
            code = compile("\n" * (line - 1) + statement.expression, FILE_NAME, "eval")
            with tf.name_scope(f"line{line}"):
                results = tf.nest.flatten(eval(code, values))
                for (name, shape), result in zip(statement.results.items(), results, strict=False):
                    values[name] = tf.convert_to_tensor(result)
                    values[name].set_shape(shape)  # It may depend on the data.
        return [values[name] for name in self.outputs]
