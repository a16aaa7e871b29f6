"""How each kind of op rounds, and how error passes through it. A source maps its ops onto these.

Every size is in units of the op's own roundoff. A rule describes a kind of algorithm, such as a sum
in any order or a polynomial for `exp`, and holds for every backend. One backend's habit is a quirk.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lockstep.arrays import Array


class Kind(enum.Enum):
    MOVEMENT = "moves or picks values, and so never rounds"
    ARITHMETIC = "rounds once, and not at all where the result is representable"
    DIVISION = "rounds up to twice, as on a GPU, and not at all where the result is representable"
    FUNCTION = "is approximated to a few roundings"
    SUM = "adds its inputs in any order"
    MATRIX_PRODUCT = "adds products of its inputs in any order"
    RANDOM = "draws numbers that each backend may choose"
    OPAQUE = "cannot be run in float64, so its results are taken as they come"


class Decision(enum.Enum):
    """How an op's answer jumps when an input barely moves."""

    COMPARISON = enum.auto()
    EQUALITY = enum.auto()
    STEP = enum.auto()
    LARGEST = enum.auto()
    SMALLEST = enum.auto()
    RANKING = enum.auto()
    QUOTIENT = enum.auto()
    REMAINDER = enum.auto()
    GRID = enum.auto()
    """It scales its input, which rounds, and takes the nearest of some evenly spaced values."""
    GATE = enum.auto()
    """One input decides which values of another get through."""
    OPEN = enum.auto()
    """The decision cannot be set apart from the op's other work."""


BETWEEN_TWO = Decision.COMPARISON, Decision.EQUALITY
"""Decisions that go by the difference of two inputs."""


@dataclass(frozen=True)
class Use:
    """One run of an op, in float64."""

    inputs: Sequence[Array]
    """Those that are floats."""
    result: Array
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Array:
        return np.asarray(np.abs(self.result))


INPUT_ERROR = 2.0
"""An op with a `backward_error` may act as if its inputs were off by this much."""

IN_ORDER_DEVIATION = 0.42
"""The standard deviation of one rounding, in units of the roundoff times the value's size."""

_FUNCTION = 4.0
"""Good libraries are within one or two ulps, and an ulp is two roundoffs."""

_MOST_LOST = 200.0
"""`log(1 + x)` for `log1p(x)` is rounding while it keeps three digits, and then a bug."""


def _once(use: Use) -> Array:
    """A complex answer holds the errors of the two parts."""
    result = use.result
    return np.abs(result.real) + 1j * np.abs(result.imag) if result.dtype.kind == "c" else use.size


def _product(use: Use) -> Array:
    if use.result.dtype.kind != "c":
        return use.size
    (a, b), (c, d) = ((np.abs(x.real), np.abs(x.imag)) for x in (use.inputs[0], use.inputs[-1]))
    return np.asarray(2 * (a * c + b * d) + 2j * (a * d + b * c))


def _whole(use: Use) -> Array:
    return use.size


def _twice(use: Use) -> Array:
    return 2 * use.size


def _remainder(use: Use) -> Array:
    """A GPU takes x - y * trunc(x / y), which is exact only for whole numbers."""
    return np.where(use.result == np.rint(use.result), 0, use.size + np.abs(use.inputs[0]))


def _relative(use: Use) -> Array:
    return _FUNCTION * use.size


def _absolute(use: Use) -> Array:
    """For a difference from 1, the logarithm of a sum near 1, or a shift by a multiple of pi."""
    return np.asarray(_FUNCTION * (use.size + 1))


def _sine(use: Use) -> Array:
    """Just above zero there is no multiple of pi to shift by."""
    x = use.inputs[0]
    return np.asarray(_FUNCTION * (use.size + np.where(x.real < 0, 1, np.minimum(1, np.abs(x)))))


def _near_zero(use: Use) -> Array:
    return np.asarray(_FUNCTION * (use.size + np.minimum(1, _MOST_LOST * use.size)))


def _erfc(use: Use) -> Array:
    """GELU is often written as x * erfc(...), but it is defined, and fused, with 1 + erf."""
    return _absolute(use) if use.attrs.get("is_multiplied") else _relative(use)


_MANY_STEPS, _SHORT_POLYNOMIAL = 4, 12
"""Times a plain function's error: for special functions, which take many steps, and for the inverse
trigonometric ones, which Vulkan's specification allows 4096 ulps."""


def _special(use: Use) -> Array:
    return _MANY_STEPS * _relative(use)


def _log_gamma(use: Use) -> Array:
    return _MANY_STEPS * _absolute(use)


def _angle(use: Use) -> Array:
    return _SHORT_POLYNOMIAL * _relative(use)


def _power(use: Use) -> Array:
    """It ends in exp(t), whose relative error is the absolute error of t."""
    size = use.size
    return np.asarray((_FUNCTION + np.abs(np.log(np.where(size > 0, size, 1)))) * size)


def _along(use: Use) -> tuple[int, ...]:
    """The axes whose values a softmax shares 1 among."""
    return tuple(range(use.result.ndim)[use.attrs.get("along", slice(-1, None))])


def _shares(use: Use) -> int:
    return math.prod(use.inputs[0].shape[axis] for axis in _along(use))


def _softmax(use: Use) -> Array:
    return _power(use) + math.sqrt(_shares(use)) / 2 * use.size


def _log_softmax(use: Use) -> Array:
    return np.asarray((_FUNCTION + math.sqrt(_shares(use)) / 2) * (use.size + 1))


def _cross_entropy(use: Use) -> Array:
    return np.asarray((_FUNCTION + math.sqrt(use.inputs[0].shape[-1]) / 2) * (use.size + 1))


def _reduction(use: Use) -> Array:
    return (_FUNCTION + math.sqrt(use.inputs[0].size / use.result.size)) * use.size


def _running_product(use: Use) -> Array:
    return (_FUNCTION + math.sqrt(use.inputs[0].size)) * use.size


def _batch_norm(use: Use) -> Array:
    """The offset and the mean may cancel most of x. In training, so may E[x^2] - E[x]^2."""
    x, scale, offset, *statistics = use.inputs
    if use.attrs.get("is_training"):
        factor = _FUNCTION + math.sqrt(x.size / scale.size) * np.mean(x**2) / np.var(x)
        return np.asarray(factor * (use.size + np.abs(offset).max()))
    if use.result.shape != x.shape:
        return _relative(use)
    mean, variance = statistics
    shift = np.abs(offset) + np.abs(mean * scale) / np.sqrt(variance + use.attrs["epsilon"])
    axis = use.attrs.get("feature_index", 1 if b"NC" in use.attrs.get("data_format", b"") else -1)
    return np.asarray(_FUNCTION * (use.size + shift.reshape(-1, *[1] * (~axis % x.ndim))))


def _spectrum(use: Use) -> Array:
    """Iterating stops at a tolerance that is relative to the largest value."""
    is_values = use.result.ndim < use.inputs[0].ndim
    return _relative(use) + (2 * _FUNCTION * use.size.max(-1, keepdims=True) if is_values else 0)


def _elimination(use: Use) -> Array:
    """Gaussian elimination loses digits in proportion to the matrix's condition number."""
    matrix, size = use.inputs[0], use.size
    if not (matrix.size and np.isfinite(matrix).all()):
        return _relative(use)
    condition = np.asarray(np.nan_to_num(np.linalg.cond(matrix, "fro").real, posinf=0))
    if size.ndim < matrix.ndim:
        return np.asarray(_relative(use) + condition * size)
    typical = np.sqrt(np.mean(size**2, (-2, -1), keepdims=True) / matrix.shape[-1])
    return np.asarray(_relative(use) + condition[..., None, None] * typical)


def _grid(use: Use) -> Array:
    """A step is counted from the range's lower end, so even zero may come back rounded."""
    ends = [np.abs(x).max() for x in use.inputs[1:]] or [use.attrs["min"], use.attrs["max"]]
    return np.asarray(_relative(use) + 2 * _FUNCTION * max(map(abs, ends)))


def _resize(use: Use) -> Array:
    """The position of each sample is rounded too, and positions grow with the image."""
    return np.asarray(_relative(use) + max(use.inputs[0].shape[1:3]) * np.std(use.inputs[0]))


def _resample(use: Use) -> Array:
    """The same, for an image whose channels come before its rows."""
    image = use.inputs[0]
    return np.asarray(_relative(use) + max(image.shape[2:] or image.shape) * np.std(image))


def _fourier(use: Use) -> Array:
    """Each pass of a fast transform spreads the rounding of its largest values over all of them."""
    largest = use.size.max(tuple(range(1, use.result.ndim)), keepdims=True)
    return np.asarray(_relative(use) + _FUNCTION * math.log2(max(use.inputs[0].shape)) * largest)


def _absorbed_shares(use: Use, roundoff: float) -> Array:
    """Added in order, each small term rounds by up to its own size, and all the same way."""
    return np.asarray(np.minimum(use.result, roundoff).sum(_along(use), keepdims=True) * use.result)


def _absorbed_logs(use: Use, roundoff: float) -> Array:
    lost = np.minimum(np.exp(use.result), roundoff).sum(_along(use), keepdims=True)
    return np.broadcast_to(lost, use.result.shape)


def _mean_terms(use: Use) -> int:
    return max(use.inputs[0].size // use.result.size, 1)


def _window_terms(use: Use) -> int:
    return max(int(math.prod(use.attrs["ksize"])), 1)


def _round_away(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))


Loss = Callable[[Use, float], Array]
"""Given the type's roundoff: how much more each result may be off, as an absolute error."""


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    kind: Kind
    error: Callable[[Use], Array] = _relative
    """The most that an honest kernel is off. A sum has `sum_error` instead."""
    backward_error: bool = False
    absorbs: Loss | None = None
    """What it loses in float32 by adding small terms to a large total."""
    elementwise: bool = False
    steep: bool = False
    """Its largest results have the largest relative errors."""
    shares_error: bool = False
    """The values of one channel share a statistic, whose error scales them all alike."""
    conditioned: bool = False
    """Its error grows with its matrix's condition number."""
    adds: int = 0
    """For an addition or a subtraction, the sign of its second input."""
    fusable: bool = False
    """A fused multiply-add may take its result unrounded, while other ops take it rounded."""
    scales_by: tuple[int, ...] = ()
    """If one of these inputs is a power of two, it does not round."""
    averages: Callable[[Use], int] | None = None
    """For a sum that is divided by its number of terms: that number."""
    is_narrow: bool = False
    """For a sum: it is defined to add in its own type. Any other adds 16-bit values in float32."""
    linear: bool = True
    """For a sum: it is linear in its first float input, and so can be run in parts."""
    decision: Decision | None = None
    deciding: tuple[int, ...] = (0,)
    """The inputs that the decision depends on."""
    step: Callable[[Array], Array] | None = None
    """For a decision that rounds to a whole number: how."""
    keeps_order: bool = False
    """Its result is its input's values in the same order, if the types allow."""
    open_zero_sign: bool = False
    """It may give +0 or -0, as it picks between equal values or adds in any order."""
    uses_zero_sign: bool = False
    fresh: bool = False
    """For a random op: it draws other numbers on each run."""

    @property
    def is_sum(self) -> bool:
        return self.kind in (Kind.SUM, Kind.MATRIX_PRODUCT)

    @property
    def errs_relatively(self) -> bool:
        """Whether its error is a few roundings of the result's own size, whatever the inputs."""
        return self.error in (_relative, _twice, _power, _softmax)

    def __reduce__(self) -> str:
        """Rules are compared by identity, so one goes to another process as its global's name."""
        return next(name for name, value in globals().items() if value is self)


def _function(name: str, error: Callable[[Use], Array] = _relative, **traits: Any) -> Rule:
    return Rule(name, Kind.FUNCTION, error, **{"backward_error": True, **traits})


def _sum(name: str, kind: Kind = Kind.SUM, **traits: Any) -> Rule:
    return Rule(name, kind, open_zero_sign=True, **traits)


def _step(name: str, step: Callable[[Array], Array]) -> Rule:
    return Rule(name, Kind.MOVEMENT, decision=Decision.STEP, step=step)


def _dividing(name: str, decision: Decision, step: Callable[[Array], Array]) -> Rule:
    kind, error = (
        (Kind.DIVISION, _twice) if decision is Decision.QUOTIENT else (Kind.FUNCTION, _remainder)
    )
    return Rule(name, kind, error, decision=decision, deciding=(0, 1), step=step)


MOVE = Rule("move", Kind.MOVEMENT)
RESHAPE = replace(MOVE, name="reshape", keeps_order=True)
TRANSPOSE = replace(MOVE, name="transpose")
PICK = replace(MOVE, name="pick", open_zero_sign=True)
BITCAST = replace(MOVE, name="bitcast", decision=Decision.OPEN, uses_zero_sign=True)
LOOKUP = replace(MOVE, name="lookup")
TABLE_WRITE = replace(MOVE, name="table write")

ADD = Rule("add", Kind.ARITHMETIC, _once, adds=1)
SUBTRACT = replace(ADD, name="subtract", adds=-1)
MULTIPLY = Rule("multiply", Kind.ARITHMETIC, _product, fusable=True, scales_by=(0, 1))
SQUARE = Rule("square", Kind.ARITHMETIC, _product, fusable=True)
ARITHMETIC = Rule("arithmetic", Kind.ARITHMETIC, _whole)
CAST = Rule("cast", Kind.ARITHMETIC, _once, keeps_order=True)
ROOT = Rule("root", Kind.DIVISION, _twice, elementwise=True)
DIVIDE = replace(ROOT, name="divide", fusable=True, scales_by=(1,))

FUNCTION = _function("function")
ELEMENTWISE = _function("elementwise", elementwise=True)
ERF = replace(ELEMENTWISE, name="erf")
EXP = _function("exp", elementwise=True, steep=True)
POWER = _function("power", _power, elementwise=True, steep=True, backward_error=False)
SIGMOID = _function("sigmoid", elementwise=True)
ERFC = _function("erfc", _erfc, elementwise=True)
SHIFTED = _function("shifted", _absolute, elementwise=True)
SINE = _function("sine", _sine, elementwise=True)
COSINE, TANGENT = replace(SHIFTED, name="cosine"), replace(SINE, name="tangent")
LOG1P = _function("log1p", _near_zero, elementwise=True)
HYPERBOLIC = _function("hyperbolic", _near_zero)
ANGLE = _function("angle", _angle)
ATAN2 = _function("atan2", _angle, uses_zero_sign=True)
SPECIAL = _function("special function", _special)
LOG_GAMMA = _function("log gamma", _log_gamma)
SOFTMAX = _function("softmax", _softmax, backward_error=False, absorbs=_absorbed_shares)
LOG_SOFTMAX = _function("log softmax", _log_softmax, backward_error=False, absorbs=_absorbed_logs)
CROSS_ENTROPY = _function("cross entropy", _cross_entropy)
REDUCTION = _function("reduction", _reduction)
RUNNING_PRODUCT = _function("running product", _running_product)
BATCH_NORM = _function("batch norm", _batch_norm, shares_error=True)
BATCH_NORM_GRADIENT = _function("batch norm's gradient", shares_error=True)
LOCAL_NORM = _function("local response norm")
RESIZE = _function("resize", _resize)
RESAMPLE = _function("resample", _resample, backward_error=False)
"""Its other inputs are scales and positions, and the least change to a scale can change a shape."""
FOURIER = _function("fourier", _fourier)
ELIMINATION = _function("elimination", _elimination, conditioned=True)
SVD = _function("svd", _spectrum, decision=Decision.OPEN)
EIGH = replace(SVD, name="eigh")
QR = _function("qr", decision=Decision.OPEN)

SUM = _sum("sum")
SUM_IN_OWN_TYPE = _sum("sum in its own type", is_narrow=True)
SUM_OF_TENSORS = _sum("sum of tensors", linear=False, is_narrow=True)
SCATTER_ADD = _sum("scatter add", linear=False, is_narrow=True)
MEAN = _sum("mean", averages=_mean_terms)
AVERAGE_POOL = _sum("average pool", averages=_window_terms)
MATMUL = _sum("matmul", Kind.MATRIX_PRODUCT)
CONTRACTION = _sum("convolution or einsum", Kind.MATRIX_PRODUCT)
CONTRACTION_WITH_BIAS = replace(CONTRACTION, name="convolution with a bias", linear=False)

COMPARE = Rule("compare", Kind.MOVEMENT, decision=Decision.COMPARISON, deciding=(0, 1))
EQUAL = replace(COMPARE, name="equal", decision=Decision.EQUALITY)
FLOOR, CEIL = _step("floor", np.floor), _step("ceil", np.ceil)
ROUND, ROUND_AWAY = _step("round", np.rint), _step("round away", _round_away)
SIGN = _step("sign", np.sign)
TRUNCATE = replace(_step("cast to an integer", np.trunc), keeps_order=True)
ARGMAX = Rule("argmax", Kind.MOVEMENT, decision=Decision.LARGEST)
ARGMIN = Rule("argmin", Kind.MOVEMENT, decision=Decision.SMALLEST)
TOP_K = replace(PICK, name="top k", decision=Decision.RANKING)
CHOOSE = replace(MOVE, name="choose", decision=Decision.OPEN)
UNSTABLE_SORT = replace(PICK, name="unstable sort", decision=Decision.OPEN)
UNSTABLE_ARGSORT = replace(TOP_K, name="unstable argsort")
FLOOR_DIVIDE = _dividing("floor divide", Decision.QUOTIENT, np.floor)
TRUNCATE_DIVIDE = _dividing("truncate divide", Decision.QUOTIENT, np.trunc)
FLOOR_REMAINDER = _dividing("floor remainder", Decision.REMAINDER, np.floor)
TRUNCATE_REMAINDER = _dividing("truncate remainder", Decision.REMAINDER, np.trunc)
FAKE_QUANTISE = _function("fake quantise", _grid, decision=Decision.GRID)
QUANTISE = _function("quantise", decision=Decision.GRID)
NARROW = replace(MOVE, name="reduce precision", decision=Decision.OPEN)
RELU_GRADIENT = replace(PICK, name="relu's gradient", decision=Decision.GATE, deciding=(1,))
LEAKY_GRADIENT = _function("leaky relu's gradient", decision=Decision.GATE, deciding=(1,))
POOL_GRADIENT = _function("max pool's gradient", decision=Decision.OPEN)
TEST = Rule("test", Kind.MOVEMENT, decision=Decision.GATE)
"""Any other op that makes discrete values from its first input, such as a cast to a boolean."""

SEEDED_DRAW = Rule("seeded draw", Kind.RANDOM)
FRESH_DRAW = Rule("fresh draw", Kind.RANDOM, fresh=True)
COMPOSITE = _function("composite")
"""It rounds as the ops that define it do."""
OPAQUE = Rule("opaque", Kind.OPAQUE)
UNLISTED = _function("unlisted")
"""It passes where it rounds as little as any function. Beyond that, nothing is known about it."""

DECOMPOSITIONS = frozenset({SVD, EIGH, QR})
UNSTABLE_SORTS = frozenset({UNSTABLE_SORT, UNSTABLE_ARGSORT})
WITHOUT_BOUND = frozenset({OPAQUE, UNLISTED})


def in_order_error(total: Array, squares: Array, count: Array) -> Array:
    """The root of the sum of the squares of the running totals, when terms are added in order."""
    spread = np.hypot(np.abs(total) / math.sqrt(3), np.sqrt(squares / 2))
    return np.asarray(np.sqrt(np.maximum(count, 1)) * spread)


def sum_error(total: Array, squares: Array, count: Array, roundoff: float, gain: float) -> Array:
    """For a sum of `count` terms whose squares add up to `squares`, in the worst order.

    Each addition rounds the running total, so the errors add up like a random walk. Terms that
    are all alike round the same way every time, and then the errors add up in a straight line.
    """
    size, count = np.abs(total), np.maximum(count, 1)
    alike = squares / count - (size / count) ** 2 < (roundoff * size) ** 2 + 1e-12 * squares / count
    return np.asarray(
        in_order_error(total, squares, count) + size + np.where(alike, count * size / (3 * gain), 0)
    )


def sums_exactly(inputs: Sequence[Array], squares: Array, count: Array, roundoff: float) -> Array:
    """Where no order of adding can round: whole numbers whose magnitudes add up to little."""
    whole = all(np.array_equal(x.flat[:8], np.rint(x.flat[:8])) for x in inputs) and all(
        np.array_equal(x, np.rint(x)) for x in inputs
    )
    return np.asarray(whole & (np.sqrt(count * squares) * roundoff <= 1))


def scales_exactly(rule: Rule, inputs: Sequence[Array]) -> bool:
    """Whether it multiplies or divides by a power of two."""
    factors = (inputs[index] for index in rule.scales_by)
    return any(x.size == 1 and x.dtype.kind == "f" and abs(np.frexp(x)[0]) == 0.5 for x in factors)
