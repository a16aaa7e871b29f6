"""One op, the values that it takes, and a list of ops that run in order."""

from __future__ import annotations

import abc
import copy
import enum
import functools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from lockstep.arrays import Array, DType, frozen, is_inexact, is_real_float, wide_type, widen
from lockstep.ir import rules
from lockstep.ir.grids import Grid
from lockstep.ir.rules import Rule

HANDLE: DType = np.dtype("V1")
"""The type of an input or a result that is no array: a variable, a table or a list of tensors."""


class ProgramError(Exception):
    """A program does not take these inputs, as when an index is out of range."""

    def __init__(
        self, summary: str, op: str | None = None, error: BaseException | None = None
    ) -> None:
        """`op` is the name of the op at fault, and `error` is the framework's own exception."""
        super().__init__(summary)
        self.op, self.error = op, error


class NoKernel(ProgramError):
    """The framework may only lack a kernel for these types."""


@dataclass(frozen=True)
class Site:
    """Where the user's code created an op."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Role(enum.Enum):
    """What the interpreter does with an op."""

    COMPUTE = "runs it"
    CONSTANT = "runs it, and takes its result as a literal or a weight"
    FORWARD = "hands its inputs on as its results"
    READ = "gives the value of the variable that is its input"
    WRITE = "makes its second input the value of its first"
    CALL = "runs the block that `callee` gives"
    IF = "runs the first of its regions if its first input is true, and else the second"
    CASE = "runs the region that its first input numbers, or else the last"
    LOOP = "runs its second region for as long as its first returns true"
    REPEAT = "runs the blocks that its `turns` gives, for a loop that is built in another way"
    COMPOSITE = "runs the block that `callee` gives, which defines it. A backend gets it whole"


class Trait(enum.Flag):
    """What else is worth knowing about an op. No op needs any."""

    WEIGHT = enum.auto()
    """A constant that a slice takes as it does a variable, and does not write as a literal."""
    CONVERTS = enum.auto()
    """It changes its input's type."""
    FOLDS = enum.auto()
    """Compilers need its result as a literal if its inputs are literals."""
    FOLDS_INDICES = enum.auto()
    """The same, for its 32-bit and 64-bit integer results, which are often axes and shapes."""
    SPREADS = enum.auto()
    """It gives a literal its shape, in a language whose other ops do not broadcast."""
    BROADCASTS = enum.auto()
    ONLY_READS = enum.auto()
    """It takes a variable, and does not change it."""
    MAY_ADD_WIDER = enum.auto()
    """A sum that asks for additions in its own type, which a compiler may or may not obey."""
    IS_MULTIPLIED = enum.auto()
    """A multiplication takes its result."""
    IS_STABLEHLO = enum.auto()
    """An export to StableHLO leaves it as it is."""
    QUANTISES = enum.auto()
    """Its kernel rounds inputs or results to a few bits, so it has a `leeway`."""
    HIDES_GRIDS = enum.auto()
    """It also quantises values inside itself, as a fused LSTM does. Its leeway is only a guess."""

    # These tell `lockstep check` which inputs are indices and masks.
    PASSES_FIRST = enum.auto()
    """Its results hold values of its first input."""
    PASSES_ALL = enum.auto()
    """Its results hold values of any of its inputs."""
    PICKS = enum.auto()
    """It takes a fixed part of its data, such as one column."""
    INDEXES = enum.auto()
    """It has `indexing`."""
    IGNORES_VALUES = enum.auto()
    """Its result depends only on its input's shape."""
    NOT_EQUAL = enum.auto()


def traits_by_op(table: Mapping[Trait, str]) -> dict[str, Trait]:
    """For a table that lists the ops with each trait: all the traits of each op."""
    found: dict[str, Trait] = {}
    for trait, names in table.items():
        found.update({name: found.get(name, trait) | trait for name in names.split()})
    return found


@dataclass(eq=False)
class Variable:
    array: Array
    cached: Any = None
    """A source may keep its framework's copy here."""


@dataclass(eq=False, slots=True)
class Tensor:
    """One value of one run. Equal arrays in two tensors are still two values."""

    value: Any
    """An array, a `Variable`, or a framework's handle."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a caller of the interpreter has found out about it."""

    def __post_init__(self) -> None:
        if isinstance(self.value, np.ndarray | np.generic):
            # To copy a large transposed matrix takes far longer than a product with it.
            is_large = self.value.ndim == 2 and self.value.size >= 1 << 20
            order = "F" if is_large and self.value.flags.f_contiguous else "C"
            self.value = np.asarray(self.value, order=order)  # type: ignore[call-overload]

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def is_inexact(self) -> bool:
        return self.is_array and is_inexact(self.value.dtype)

    @property
    def array(self) -> Array:
        assert isinstance(self.value, np.ndarray), "This value is a handle."
        return self.value


class Indexing(NamedTuple):
    indices: int
    """Which input holds the indices."""
    size: int
    """How many values they may take."""
    table: int | None
    """Which input they index, if any."""


class Turn(NamedTuple):
    """One run of a block inside a loop."""

    block: Block | None
    """`None` if there is nothing to run, and only `selectors` to tell of."""
    inputs: list[Tensor]
    name: str
    selectors: Sequence[Tensor | None] = ()
    """The values that decided whether the loop went on."""


Turns = Generator[Turn, list[Tensor], list[Tensor]]
"""It is sent the results of each turn, and returns those of the loop."""


class Op(abc.ABC):
    """One op of a program. A source sets the first five attributes, and implements `run`."""

    type: str
    name: str
    rule: Rule
    input_types: Sequence[DType]
    output_types: Sequence[DType]
    site: Site | None = None
    role = Role.COMPUTE
    traits = Trait(0)
    attrs: Mapping[str, Any] = {}
    """The attributes that its rule reads."""
    regions: Sequence[Block] = ()
    function = ""
    """With its name, this finds it in `Program.sites`."""
    on_xla = ""
    """What to call it, if the reference has no kernel for it and gives it to XLA."""
    result_names: Sequence[str] = ()
    """What its file calls its results, if it names them."""
    borrowed_from = ""
    """The built-in backend whose runtime runs it, if the reference has no kernel for it."""
    grids: Mapping[int, Grid] = {}
    input_grids: Mapping[int, Grid] = {}
    """For each result and each input that is quantised, and is passed as real numbers."""

    @abc.abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Takes and gives arrays of its `input_types` and `output_types`. It changes no input.

        Raises `ProgramError` for inputs that it does not take.
        """

    def widened(self) -> Op:
        """The same op with every float as float64, or itself if it cannot run that way."""
        wide = copy.copy(self)
        wide.input_types = [*map(wide_type, self.input_types)]
        wide.output_types = [*map(wide_type, self.output_types)]
        return wide

    def unrounded(self) -> Op:
        """The same op in plain float32: it quantises no input and no result."""
        return self

    def leeway(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """For an op that `QUANTISES`: its result with no rounding, and how far from that each value
        of an honest kernel can be."""
        raise NotImplementedError(f"{self.type} has the trait QUANTISES, and no leeway().")

    def undefined(self, inputs: Sequence[Any]) -> str | None:
        """What it does with these inputs that each backend may do in its own way."""
        if Trait.CONVERTS in self.traits and is_real_float(self.input_types[0]):
            if (target := self.output_types[0]).kind in "iu":
                whole, limits = np.trunc(widen(inputs[0])), np.iinfo(target)
                if not ((whole >= float(limits.min)) & (whole < float(limits.max + 1))).all():
                    return f"casts NaN or an out-of-range value to {target.name}"
        return None

    def decision_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The inputs as its rule takes them: an argmax's axis is its second input."""
        return inputs

    def indexing(self, inputs: Sequence[Array]) -> Indexing:
        raise NotImplementedError(f"{self.type} has the trait INDEXES, and no indexing().")

    def callee(self, inputs: Sequence[Any]) -> Block:
        return self.regions[0]

    def turns(self, inputs: list[Tensor]) -> Turns:
        raise NotImplementedError(f"{self.type} has the role REPEAT, and no turns().")

    @property
    def scope(self) -> str:
        """For a call: what the names of the ops inside it start with."""
        return f"{self.name}/"

    @property
    def is_control_flow(self) -> bool:
        return self.role in (Role.IF, Role.CASE, Role.LOOP, Role.REPEAT)

    @property
    def decides(self) -> bool:
        """Whether its answer may jump when an input barely moves, or is open in some other way."""
        on_floats = self.rule.decision and any(map(is_inexact, self.input_types))
        return bool(on_floats) or self.rule in rules.UNSTABLE_SORTS

    def is_true(self, condition: Array) -> bool:
        """For the condition of a branch or a loop."""
        return bool(condition.size if condition.ndim else condition)

    def branch(self, selector: Array) -> Block:
        index = int(not self.is_true(selector)) if self.role is Role.IF else int(selector.item())
        return self.regions[index if 0 <= index < len(self.regions) else -1]

    def execute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [tensor.value for tensor in inputs]
        if self.role is Role.READ and isinstance(values[0], Variable):
            return [Tensor(values[0].array)]
        if self.role is Role.WRITE and isinstance(values[0], Variable):
            values[0].array = values[1]
            return []
        return [*map(Tensor, self.run(values))]

    def renamed(self, name: str, site: Site | None) -> Self:
        other = copy.copy(self)
        other.name, other.site = name, site
        return other


class Constant(Op):
    role, rule, type, input_types = Role.CONSTANT, rules.MOVE, "constant", ()

    def __init__(self, name: str, value: Array) -> None:
        self.name, self.value, self.output_types = name, frozen(value), [value.dtype]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [self.value]


class Access(Op):
    """Reads or writes a variable, around an op of a slice that takes one."""

    rule = rules.MOVE

    def __init__(self, name: str, role: Role, dtype: DType) -> None:
        self.name, self.role, self.type = name, role, role.name.lower()
        is_read = role is Role.READ
        self.input_types = [HANDLE] if is_read else [HANDLE, dtype]
        self.output_types = [dtype] if is_read else []

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        raise ProgramError(f"{self.name} was given no variable.")


def rule_for(listed: Rule | None, inputs: Sequence[DType], outputs: Sequence[DType]) -> Rule:
    """The rule of a cast, or of an op that a source's table does not list, goes by its types."""
    if listed and listed is not rules.CAST:
        return listed
    taken, made = ([*map(is_inexact, types)] for types in (inputs, outputs))
    if any(taken) and made and not any(made):
        if listed and outputs[0].kind in "iu" and is_real_float(inputs[0]):
            return rules.TRUNCATE
        return rules.CHOOSE if any(taken[1:]) else rules.TEST
    return listed or (rules.UNLISTED if any(taken) or any(made) else rules.MOVE)


class Node(NamedTuple):
    """An op, with the names of the values that it takes and makes."""

    op: Op
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True, eq=False)
class Block:
    """Ops in the order in which they run. It uses no value from outside but its arguments."""

    arguments: Sequence[str]
    nodes: Sequence[Node]
    results: Sequence[str]

    @functools.cached_property
    def last_uses(self) -> list[list[str]]:
        """For each node, the values that nothing needs after it."""
        last = {
            name: at for at, node in enumerate(self.nodes) for name in (*node.inputs, *node.outputs)
        }
        found: list[list[str]] = [[] for _ in self.nodes]
        for name in last.keys() - set(self.results):
            found[last[name]].append(name)
        return found

    def with_late_use_of(self, weights: Collection[str]) -> Block:
        """The same, with each op that takes only these and constants moved to where its result is
        first needed. Many files dequantise all their weights first, and so would hold them all."""
        fixed, waiting, nodes = set(weights), dict[str, Node](), list[Node]()

        def add_makers(names: Sequence[str]) -> None:
            pending = [waiting[name] for name in reversed(names) if name in waiting]
            while pending:
                if earlier := [waiting[name] for name in pending[-1].inputs if name in waiting]:
                    pending += earlier
                elif [name for name in pending[-1].outputs if waiting.pop(name, None)]:
                    nodes.append(pending.pop())
                else:
                    pending.pop()

        for node in self.nodes:
            is_pure = node.op.rule.kind is not rules.Kind.RANDOM and node.outputs
            if is_pure and fixed.issuperset(node.inputs):
                fixed.update(node.outputs)
                waiting.update(dict.fromkeys(node.outputs, node))
            else:
                add_makers(node.inputs)
                nodes.append(node)
        add_makers(list(waiting))
        return Block(self.arguments, nodes, self.results)

    def ops(self) -> Iterator[Op]:
        """With those inside its calls, loops and branches."""
        for node in self.nodes:
            yield node.op
            for region in node.op.regions:
                yield from region.ops()
