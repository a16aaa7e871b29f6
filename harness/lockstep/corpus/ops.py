"""Reads `ops.toml` into ops and their cases. It needs no TensorFlow."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError, unknown
from lockstep.settings.options import words
from lockstep.textfile import parse_toml, read_text

INPUTS = "xyzic"
INPUT_NAME = re.compile(rf"(?<![\w.\"'])[{INPUTS}]\b(?![=\"'])")
FIXED_TYPES = {"i": "int32", "c": "bool"}
BENCH = "bench"
"""The name of the shape that is timed."""

INTEGER_EDGES = ("limits",)


@dataclass(frozen=True, eq=False)
class CorpusOp:
    name: str
    group: str
    call: str
    dtypes: tuple[str, ...]
    shapes: Mapping[str, list[list[int]]]
    edges: tuple[str, ...]
    ranges: Mapping[str, Any]
    """For an input: its bounds, or `sorted` or `permutation`."""
    quick: bool

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in INPUTS if name in INPUT_NAME.findall(self.call))

    @functools.cached_property
    def cases(self) -> tuple["Case", ...]:
        """Every shape on the first dtype, every dtype on the first shape, then the edge values."""
        first = next(iter(self.shapes))
        found = [Case(self, self.dtypes[0], shape) for shape in self.shapes if shape != BENCH]
        found += [Case(self, dtype, first) for dtype in self.dtypes[1:]]
        for edge in self.edges:
            if edge in INTEGER_EDGES:
                dtypes = [dtype for dtype in self.dtypes if "int" in dtype]
            else:
                dtypes = [dtype for dtype in self.dtypes[:1] if dtype == "float32"]
            found += [Case(self, dtype, first, edge) for dtype in dtypes]
        return tuple(found)

    def input_shapes(self, name: str) -> dict[str, list[int]]:
        """For each input, its shape in the case of this name. A single shape serves for all."""
        shapes = self.shapes[name]
        return dict(zip(self.inputs, shapes * len(self.inputs), strict=False))

    @property
    def benchmark(self) -> "Case | None":
        return Case(self, self.dtypes[0], BENCH) if BENCH in self.shapes else None


@dataclass(frozen=True)
class Case:
    op: CorpusOp
    dtype: str
    shape: str
    edge: str = ""

    @property
    def name(self) -> str:
        return f"{self.op.name}/{self.dtype}/{self.edge or self.shape}"

    @property
    def method(self) -> str:
        """The name of its test."""
        return f"test_{self.name.replace('/', '__')}"

    @property
    def quick(self) -> bool:
        """Edge values are left out of the sample, as some results depend on the CPU."""
        return self.op.quick and not self.edge and self.dtype == self.op.dtypes[0]


def read_data(name: str) -> dict[str, Any]:
    path = Path(__file__).with_name(name)
    return dict(parse_toml(path, read_text(path)))


@functools.cache
def all_ops() -> Mapping[str, CorpusOp]:
    data = read_data("ops.toml")
    return ops_of(data["family"], data)


def ops_of(families: Iterable[Mapping[str, Any]], data: Mapping[str, Any]) -> dict[str, CorpusOp]:
    """`data` is all of ops.toml, whose named shapes a family may use."""
    ops = {}
    for family in families:
        for name, own in family["ops"].items():
            facts = {**family, **({"call": own} if isinstance(own, str) else own)}
            shapes = facts["shapes"]
            ops[name] = CorpusOp(
                name,
                facts["group"],
                facts["call"],
                tuple(facts["dtypes"]),
                data["shapes"][shapes] if isinstance(shapes, str) else shapes,
                tuple(facts.get("edges", ())),
                {key: facts[key] for key in INPUTS if key in facts},
                name in data["quick"],
            )
    return ops


def all_cases() -> list[Case]:
    return [case for op in all_ops().values() for case in op.cases]


def plain(name: str) -> str:
    """What `MatMul`, `mat_mul` and `matmul` have in common."""
    return name.lower().replace("_", "")


def find(name: str) -> CorpusOp | None:
    return next((op for op in all_ops().values() if plain(op.name) == plain(name)), None)


def named(text: str) -> list[CorpusOp]:
    """The ops of `--ops`: names, or `quick` or `all`."""
    found: list[CorpusOp] = []
    for word in words(text):
        if word.lower() in ("all", "quick"):
            found += [op for op in all_ops().values() if op.quick or word.lower() == "all"]
        elif op := find(word):
            found.append(op)
        else:
            raise UsageError(f"{unknown('op', word, all_ops())} See lockstep bench --list_ops.")
    if not found:
        raise UsageError("--ops names no op. Write, for example, --ops=matmul,add.")
    return list(dict.fromkeys(found))
