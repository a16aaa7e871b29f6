"""A file's ops, each of which can be run alone, whatever the file's format."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array

Key = int | str
"""What the format calls a tensor by: its index or its name."""


@dataclass(frozen=True)
class FileTensor:
    name: str
    step: float = 0.0
    """For a quantised tensor, the distance between two of its values. They run from low to high."""
    low: float = 0.0
    high: float = 0.0

    def rounded(self, value: Array) -> Array:
        if not self.step or value.dtype.kind != "f":
            return value
        return np.clip(np.round(value / self.step) * self.step, self.low, self.high)


@dataclass(frozen=True, eq=False)
class FileOp:
    type: str
    inputs: tuple[Key, ...]
    """Only those that depend on the file's inputs."""
    outputs: tuple[Key, ...]
    index: int
    """Its place in the file."""
    name: str = ""


@dataclass(frozen=True)
class Weight:
    name: str
    value: Array
    """The real numbers that it stands for."""
    step: Array
    """The distance to the next value that the file could hold. It broadcasts to `value`."""


class FileGraph(abc.ABC):
    """Ops take and give real numbers: each quantises its inputs and dequantises its outputs."""

    accelerator = ""
    """What `plain` switches off, for messages."""

    tensors: Mapping[Key, FileTensor]
    ops: Sequence[FileOp]
    """In execution order, less those that only prepare weights."""
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    """Both are in the order of the model's function."""

    @abc.abstractmethod
    def run_op(self, op: FileOp, inputs: Sequence[Array]) -> Sequence[Array]: ...

    @abc.abstractmethod
    def weights_of(self, op: FileOp) -> Sequence[Weight]: ...

    @abc.abstractmethod
    def table_rows(self, op: FileOp) -> int:
        """How many rows the constant table has that this op looks up. Zero for any other op."""

    @abc.abstractmethod
    def plain(self) -> FileGraph:
        """The same ops on the runtime's own kernels."""

    @abc.abstractmethod
    def run_plain(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The whole file's outputs, on the runtime's own kernels."""

    @abc.abstractmethod
    def in_float(self) -> FileGraph:
        """The same ops and weights, with no tensor between them quantised."""

    @abc.abstractmethod
    def rounded_again(self, seed: int, corrected: Collection[Key]) -> FileGraph:
        """`in_float`, with each weight moved as far as rounding it did.

        An op that rounds values inside itself, such as a loop, stays quantised, unless it
        makes or takes a tensor whose range was `corrected`.
        """

    @property
    @abc.abstractmethod
    def hides_ranges(self) -> bool:
        """Whether it has quantised tensors inside an op, such as a loop or a fused LSTM."""

    @functools.cached_property
    def producers(self) -> dict[Key, FileOp]:
        return {key: op for op in self.ops for key in op.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Key, list[FileOp]]:
        found: dict[Key, list[FileOp]] = {key: [] for key in (*self.inputs, *self.producers)}
        for op in self.ops:
            for key in op.inputs:
                found[key].append(op)
        return found

    def run_all(self, inputs: Iterable[Array]) -> dict[Key, Array]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for op in self.ops:
            values.update(self.results(op, values))
        return values

    def results(self, op: FileOp, values: Mapping[Key, Array]) -> dict[Key, Array]:
        return dict(zip(op.outputs, self.run_op(op, [values[k] for k in op.inputs]), strict=True))

    def ops_for(self, key: Key, known: Mapping[Key, object]) -> list[FileOp]:
        """The ops that compute a tensor from `known` ones, in order."""
        found, pending = {self.producers[key]}, [self.producers[key]]
        while pending:
            for name in pending.pop().inputs:
                if name not in known and (op := self.producers[name]) not in found:
                    found.add(op)
                    pending.append(op)
        return sorted(found, key=lambda op: op.index)

    def compute(self, key: Key, known: Mapping[Key, Array]) -> Array:
        """A tensor's value, where the other `known` tensors have the given values."""
        values: dict[Key, Array] = {}
        for op in self.ops_for(key, known):
            given = [known[name] if name in known else values[name] for name in op.inputs]
            values.update(zip(op.outputs, self.run_op(op, given), strict=True))
        return values[key]


def half_steps(value: Array) -> Array:
    """For float16 values. One with few digits, such as 1 or 0.75, was not rounded."""
    has_digits = value.view(np.uint16) & 31 > 0
    return np.asarray(np.abs(np.spacing(value)).astype(np.float32) * has_digits)


def moved_by_rounding(stored: Array, random: np.random.Generator) -> Array:
    """Integers or float16 values, of which some have moved by one step.

    A rounding error has a variance of a twelfth of a step squared, so one value in twelve moves.
    """
    if stored.size < 2 or stored.min() == stored.max():
        return stored
    draws = random.integers(0, 24, stored.shape, np.int8)
    moves = (draws == 0).astype(np.int8) - (draws == 1)
    if stored.dtype == np.float16:
        return np.asarray(stored + moves * half_steps(stored), np.float16)
    inside = (stored > np.iinfo(stored.dtype).min + 1) & (stored < np.iinfo(stored.dtype).max)
    return np.asarray(stored + moves * inside, stored.dtype)
