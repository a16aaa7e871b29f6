"""A function of a model as plain data, in its framework's own ops."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from lockstep.arrays import Array, DType, Spec, dtype_name
from lockstep.ir import rules
from lockstep.ir.ops import Block, Op, Site, Trait
from lockstep.model_source import Source
from lockstep.outcome import Failure, Outcome, Signature, Stage, State

STABLEHLO, SAVED_MODEL = "stablehlo", "saved_model"
OPEN_STABLEHLO = "stablehlo with open dimensions"
ONNX, ONNX_MLIR, TFLITE = "onnx", "onnx in mlir", "tflite"
TORCH_MODULE, TORCH_EXPORT = "torch module", "torch export"
TORCH_OPS, TORCH_MLIR = "torch ops", "torch in mlir"
"""The forms that the built-in backends take. A source and a backend may agree on any other."""

IMPORTED_MLIR = ONNX_MLIR, TORCH_MLIR
"""The forms that IREE's own importers give, as text for fixed shapes."""

Values = Sequence[Array | None]
"""One value for each slot of a program. A `resource` slot has none."""

Sites = Mapping[tuple[str, str], Site]
"""Keyed by an op's `function` and `name`."""


@dataclass(frozen=True)
class Slot:
    """One input of a program.

    A `variable` or a `constant` (a weight) takes its value from the model's state. A `resource` is
    some other handle, such as a lookup table's, which only the framework itself can use.
    """

    kind: Literal["argument", "variable", "constant", "resource"]
    spec: Spec

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass(frozen=True)
class Export:
    """A request for a program in a form that a backend takes."""

    form: str
    values: Sequence[Any]
    """One for each slot. The export need only work for their shapes."""
    fed: Sequence[int] = ()
    """The slots that the backend gets with each call. The export should hold the others."""
    folder: Path = Path()
    """An empty folder, for a form that is not text."""
    baked: frozenset[int] = frozenset()
    """What earlier exports of this program gave as `Exported.baked`."""


@dataclass(frozen=True)
class Exported:
    """A pure function: slots in, then the outputs and the updated variables out."""

    inputs: Sequence[int]
    """The slot that feeds each parameter. Lockstep embeds those of StableHLO that are not `fed`."""
    outputs: Sequence[Spec]
    route: str
    """How the function took this form, for users."""
    text: str = ""
    updates: Sequence[Spec] = ()
    baked: frozenset[int] = frozenset()
    """The slots whose values are part of the text, because it needs them as constants."""
    uses_inputs: bool = True
    state: int = 0
    """With open dimensions: how many of the last inputs go to `set_state`, and not to `main`."""
    compiler_options: str = ""
    """Those that the user gave `jax.jit`, as JSON."""


class ExportError(Exception):
    """The program cannot be expressed in the form that a backend needs."""

    def __init__(self, summary: str, log: str = "", kind: str = "", op: str | None = None) -> None:
        """`kind` is the error's signature, for a summary that opens with a name of the user's."""
        super().__init__(summary)
        signature = Signature.of_error(Stage.IMPORT, kind or summary)
        self.failure = Failure(Stage.IMPORT, summary, log, op, signature=signature)


class Runner(Protocol):
    """Runs a whole program, as a pure function of its arguments and state."""

    def run(self, args: Sequence[Array], state: State) -> Outcome: ...

    def prepare(self, args: Sequence[Array], state: State) -> Callable[[], object]:
        """A function that runs it once on inputs that are ready, for timing."""


class Reproducer(Protocol):
    """Writes a slice as code, into the folder of a bug report."""

    def write_test(self, backend: str) -> bool:
        """Writes `reduced_test.py`, or returns false to get one that replays a bundle."""

    def write_script(self, script: Path, backend: str, options: Any, threshold: float) -> str:
        """Writes a script that needs no Lockstep, and returns what it does need. Empty if it has
        none for this built-in backend. A difference over `threshold` is the fault."""


@dataclass(frozen=True, eq=False)
class Program(abc.ABC):
    """A source adds its own fields, and implements the five abstract members.

    It goes to a worker process as a pickle of its fields.
    """

    name: str
    slots: tuple[Slot, ...]
    outputs: tuple[str, ...]
    """The path of each flat output, such as `out["logits"]`."""
    _: KW_ONLY
    written: tuple[str, ...] = ()
    """The variables that it may assign."""
    resources: Mapping[str, Any] = field(default_factory=dict)
    """The object of the user's process that owns each `resource` slot's handle."""
    literals: tuple[str, ...] = ()
    """Python arguments that tracing turned into constants."""
    find_sites: Callable[[], Sites] = dict
    """For ops that do not keep their own `site`."""
    source: Source | None = None
    """For a function that a model on disk serves."""

    format: ClassVar[str]
    """The name of its `Format`."""
    forms: ClassVar[tuple[str, ...]] = ()
    """The forms that `export` gives."""
    has_ops: ClassVar[bool] = True
    """False in an old bundle whose reference is a file, which holds only that file's types."""

    @property
    @abc.abstractmethod
    def main(self) -> Block:
        """It takes the slots in order, and returns the outputs."""

    @abc.abstractmethod
    def cut(self, block: Block, **fields: Any) -> Program:
        """A program of this block, with these values for the fields that every program has.

        The block's ops are copies of this program's and `Constant`s, and `Access`es if it has
        variables. Raises `ProgramError` if the ops do not take the shapes of the slots.
        """

    @abc.abstractmethod
    def export(self, request: Export) -> Exported:
        """Raises `ExportError` if it cannot."""

    @abc.abstractmethod
    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        """Writes its own fields into an empty folder of a bundle. Returns any more as JSON."""

    @abc.abstractmethod
    def contents(self) -> Iterable[bytes]:
        """Bytes that are equal for equal computations, in any process."""

    # A source may override the following.

    def ops(self) -> Iterator[Op]:
        return self.main.ops()

    def runner(self, is_timed: bool = False) -> Runner | None:
        """How the framework itself runs it as a whole. Without one, it runs op by op."""
        return None

    def cast(self, array: Array, dtype: DType) -> Array:
        """Changes the width of a float, as its ops would."""
        return array.astype(dtype)

    def in_real_numbers(self, values: Values) -> Block:
        """`main` with each quantised tensor as the real numbers that it stands for, and with the
        `grids` of its ops set. Its ops need only run."""
        return self.main

    def handle(self, slot: Slot) -> Any:
        """What its ops take for a `resource` slot."""
        return self.resources[slot.name]

    def run_stablehlo(
        self,
        runner: Literal["xla", "interpreter"],
        text: str,
        inputs: Sequence[Array],
        outputs: Any,
    ) -> Sequence[Array] | None:
        """A second opinion on its export, from XLA or StableHLO's reference interpreter."""
        return None

    def reproducer(self, folder: Path, values: Values, embeds_weights: bool) -> Reproducer | None:
        """Without one, a bug report has the slice as a bundle."""
        return None

    @property
    def output_types(self) -> Sequence[str]:
        block = self.main
        types = dict(zip(block.arguments, (slot.spec.dtype for slot in self.slots), strict=True))
        for node in block.nodes:
            types.update(zip(node.outputs, map(dtype_name, node.op.output_types), strict=True))
        return [types[name] for name in block.results]

    @property
    def size_names(self) -> Mapping[tuple[str, int], str]:
        """For an argument and one of its open axes, its file's name for that size, if any."""
        return {}

    @property
    def holds_stablehlo(self) -> bool:
        """Whether the user wrote some of it in StableHLO, as with `jax.jit`."""
        return False

    @property
    def why_closed(self) -> str:
        """Why a StableHLO module in it cannot be opened, if there is such a module."""
        return ""

    @property
    def exporter(self) -> str:
        """If its `runner` runs the user's own code: the tool that made its ops from that code."""
        return ""

    @property
    def remarks(self) -> Sequence[str]:
        """Notes for every verdict on it, on something that the user may not have meant."""
        return ()

    @property
    def may_be_undefined(self) -> bool:
        """False spares the run that asks each op for `undefined`."""
        return self.has_ops and not self.resources

    @property
    def needs_users_process(self) -> bool:
        return bool(self.resources)

    @property
    def can_run_here(self) -> bool:
        """False in a process that lacks one of its ops. It then runs in the user's."""
        return True

    @property
    def prints_to(self) -> Literal["", "stdout", "stderr"]:
        return ""

    # The rest follows from the above.

    @functools.cached_property
    def arguments(self) -> tuple[Spec, ...]:
        return tuple(slot.spec for slot in self.slots if slot.kind == "argument")

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of its arguments and its outputs: its file's own, where it has a file."""
        source = self.source or Source("saved_model", "", "")
        arguments = source.inputs or tuple(spec.name for spec in self.arguments)
        return arguments, source.outputs or self.outputs

    @functools.cached_property
    def state_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots if slot.kind in ("variable", "constant"))

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        """Their shapes are not known."""
        pairs = zip(self.outputs, self.output_types, strict=True)
        return tuple(Spec(path, dtype, None) for path, dtype in pairs)

    @property
    def written_specs(self) -> tuple[Spec, ...]:
        return tuple(slot.spec for slot in self.slots if self.writes(slot))

    def writes(self, slot: Slot) -> bool:
        """An argument may have the same name as a variable, so the name alone does not tell."""
        return slot.kind == "variable" and slot.name in self.written

    def values(self, args: Sequence[Array], state: State) -> list[Array | None]:
        given = iter(args)
        return [next(given) if s.kind == "argument" else state.get(s.name) for s in self.slots]

    @functools.cached_property
    def traits(self) -> Trait:
        """Those that any of its ops has."""
        return functools.reduce(operator.or_, {op.traits for op in self.ops()}, Trait(0))

    @functools.cached_property
    def borrowed(self) -> Mapping[str, Sequence[str]]:
        """For each backend whose runtime the reference borrows, the ops that need it."""
        found: dict[str, dict[str, None]] = {}
        for op in (op for op in self.ops() if op.borrowed_from):
            found.setdefault(op.borrowed_from, {})[op.type] = None
        return {backend: list(types) for backend, types in found.items()}

    @functools.cached_property
    def writes_a_table(self) -> bool:
        return any(op.rule is rules.TABLE_WRITE for op in self.ops())

    @functools.cached_property
    def sites(self) -> Sites:
        """Found on first use, because only a failure needs them."""
        return self.find_sites()

    def site_of(self, op: Op) -> Site | None:
        return op.site or self.sites.get((op.function, op.name))

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.slots, self.outputs, self.written)).encode())
        for part in self.contents():
            digest.update(part)
        return digest.hexdigest()

    def find_op(self, name: str) -> tuple[str, list[Site]] | None:
        """The type and the possible source lines of an op that a compiler's location names.

        XLA prefixes an inlined op with its caller's name, so the longest suffix wins.
        """
        parts = name.split("/")
        for start in range(len(parts)):
            wanted = "/".join(parts[start:])
            if found := [op for op in self.ops() if op.name == wanted]:
                return found[0].type, [*dict.fromkeys(filter(None, map(self.site_of, found)))]
        return None

    def describe_op(self, name: str) -> str | None:
        """`Type "name" at file:line`"""
        if not (found := self.find_op(name)):
            return None
        where = f" at {' or '.join(map(str, found[1][:3]))}" if found[1] else ""
        return f'{found[0]} "{name}"{where}'


def variable_path(name: str) -> str:
    """How results name a variable, beside outputs such as `out[0]`."""
    return f"variable {name}"


def key_path(key: object) -> str:
    """How a path names an item of a dict: `["logits"]`."""
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"
