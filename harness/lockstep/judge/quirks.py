"""Known habits of single backends: less precise than a rule allows, and yet no bug.

A quirk applies only to the backends on which it was measured, and to one that names it in
`Info.quirks`. A pass that needs a quirk says so in a note.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.precision import FLOAT16_LEAST_NORMAL
from lockstep.ir import rules
from lockstep.ir.rules import Loss, Rule, Use
from lockstep.judge import limits


@dataclass(frozen=True)
class Quirk:
    name: str
    backends: tuple[str, ...]
    """Built-in backends. Their variants and subclasses have it too, and so do their files."""
    ops: tuple[Rule, ...]
    types: tuple[str, ...]
    habit: str
    """Follows the op's name in a note. `{type}` is the op's type."""
    measured: str
    loss: Loss | None = None
    """Without one, the check that uses the quirk has an experiment for it."""
    importers: tuple[str, ...] = ()
    """Backends that have it only for a model that goes through their importer, torch-mlir."""

    def covers(self, rule: Rule, dtype: str) -> bool:
        return rule in self.ops and dtype in self.types


def _flushed(size: Array) -> Array:
    return np.where(size < 1.1 * FLOAT16_LEAST_NORMAL, size, 0)


def _flushed_exp(use: Use, _: float) -> Array:
    return _flushed(use.size)


def _flushed_softmax(use: Use, _: float) -> Array:
    """The other shares gain what the flushed ones lose."""
    largest = use.size.max(-1, keepdims=True)
    lost = _flushed(use.size / largest) * largest
    return np.asarray(lost + use.size * lost.sum(-1, keepdims=True))


def _lost_to_overflow(use: Use, roundoff: float) -> Array:
    return np.where(use.size * float(np.finfo(np.float16).max) < 1 + 4 * roundoff, use.size, 0)


def _offset_from_half(use: Use, roundoff: float) -> Array:
    return np.full(use.result.shape, 3 * roundoff)


def _offset_from_one(use: Use, roundoff: float) -> Array:
    return np.full(use.result.shape, 10 * roundoff)


def _angle_error(use: Use, roundoff: float) -> Array:
    return np.minimum(rules.INPUT_ERROR * roundoff * np.abs(use.inputs[0]), limits.MOST_ANGLE_ERROR)


def _tangent_error(use: Use, roundoff: float) -> Array:
    return np.asarray(_angle_error(use, roundoff) * (1 + use.size**2))


def _left_in_window(use: Use, roundoff: float) -> Array:
    alpha, beta, bias = (abs(use.attrs[name]) for name in ("alpha", "beta", "bias"))
    squares = np.square(use.inputs[0])
    left_behind = limits.GAIN * math.sqrt(squares.shape[-1]) * np.maximum.accumulate(squares, -1)
    return np.asarray(roundoff * use.size * beta * alpha * left_behind / (bias + alpha * squares))


def _old_value_repeated(use: Use, roundoff: float) -> Array:
    count = use.attrs["terms"]
    return np.asarray(roundoff * np.sqrt(count) * np.abs(use.inputs[0]) * np.maximum(count - 2, 0))


_IREE = "iree_interpreter", "iree_llvmcpu", "iree_vulkan"
_XLA = "tf_xla", "jax"
NARROW, _WIDE = ("float16", "bfloat16"), ("float32", "float64")
_PRODUCTS = rules.MATMUL, rules.CONTRACTION, rules.CONTRACTION_WITH_BIAS
_SUMS = rules.SUM, rules.SUM_IN_OWN_TYPE, rules.MEAN, rules.AVERAGE_POOL
_ADDITIONS = rules.ADD, rules.SUBTRACT

NARROW_PRODUCTS = Quirk(
    "narrow_products",
    (*_IREE, "executorch"),
    _PRODUCTS,
    NARROW,
    "accumulates in {type}",
    "A float16 matmul that is 1,024 deep is off by 4.6e-3, and on TensorFlow by 2.1e-4.",
)
NARROW_SUMS = Quirk(
    "narrow_sums",
    ("executorch",),
    _SUMS,
    NARROW,
    "accumulates in {type}",
    "A bfloat16 cumsum of 1,024 values is off by 2.6e-2, and an average pool of 128 by 1.6e-2. "
    "Through torch-mlir, a float16 sum of 1,024 is off by 5.6e-3.",
    importers=_IREE,
)
ALWAYS_NARROW = NARROW_PRODUCTS, NARROW_SUMS
NARROW_WHEN_FUSED = Quirk(
    "narrow_when_fused",
    _XLA,
    (*_PRODUCTS, *_SUMS),
    NARROW,
    "accumulates in {type} when it is fused with the next op",
    "A bfloat16 matmul that feeds a transpose rounds each partial sum. Alone it rounds once.",
)
RECOMPUTED_INPUTS = Quirk(
    "recomputed_inputs",
    _XLA,
    (),
    NARROW,
    "computes its inputs again, and rounds them in another way",
    "In bfloat16, top_k(x * x + b) gives 11.75 where x * x + b, returned beside it, is 11.8125.",
)
REGROUPED_ADDITIONS = Quirk(
    "regrouped_additions",
    ("iree_vulkan",),
    _ADDITIONS,
    _WIDE,
    "adds in another order",
    "On lavapipe, x * x - y * y + c rounds at the size of x * x, even where x equals y.",
)
FOLDED_CONSTANTS = Quirk(
    "folded_constants",
    (*_XLA, "tf"),
    _ADDITIONS,
    (*NARROW, *_WIDE),
    "adds its constants together first",
    "In float16, (x - 2.494) - 2 becomes x - 4.492, even if x - 2.494 is returned too.",
)
FLUSHED_FLOAT16 = Quirk(
    "flushed_float16",
    (),
    (),
    ("float16",),
    f"flushes float16 values below {FLOAT16_LEAST_NORMAL:.1e} to zero",
    "IREE and XNNPACK do so on aarch64. Such a backend sets `Info.may_flush_float16`.",
)
NARROWED_FLOAT64 = Quirk(
    "narrowed_float64",
    ("openvino",),
    (),
    ("float64",),
    "computes float64 in float32",
    "Its CPU device has no float64 kernels, so even a float64 Identity rounds to float32.",
)

QUIRKS = (
    NARROWED_FLOAT64,
    NARROW_PRODUCTS,
    NARROW_SUMS,
    NARROW_WHEN_FUSED,
    RECOMPUTED_INPUTS,
    REGROUPED_ADDITIONS,
    FOLDED_CONSTANTS,
    FLUSHED_FLOAT16,
    Quirk(
        "flushed_exp",
        ("tflite",),
        (rules.EXP, rules.SIGMOID),
        ("float16",),
        "keeps no digits of a subnormal float16 result",
        "XNNPACK's float16 exp of -11 is 3.1e-5, and the right value is 1.7e-5.",
        _flushed_exp,
    ),
    Quirk(
        "flushed_softmax",
        ("tflite",),
        (rules.SOFTMAX,),
        ("float16",),
        "drops the terms that are subnormal in float16",
        "XNNPACK's float16 softmax of [0, -10] is [1, 0].",
        _flushed_softmax,
    ),
    Quirk(
        "overflowing_sigmoid",
        ("iree_llvmcpu", "iree_vulkan", *_XLA),
        (rules.SIGMOID,),
        ("float16",),
        "gives zero for a result below 1.5e-5",
        "In 1 / (1 + exp(-x)) the exp overflows, so the sigmoid of -13 is 0, and should be 2.3e-6.",
        _lost_to_overflow,
    ),
    Quirk(
        "coarse_sigmoid",
        ("onnxruntime",),
        (rules.SIGMOID,),
        _WIDE,
        "keeps few digits of a small result",
        "Its sigmoid of -17 is 8.9e-8 for 4.1e-8, and in float64 that of -30 is off by 9.5e-17.",
        _offset_from_half,
    ),
    Quirk(
        "coarse_erf",
        ("openvino", "inductor"),
        (rules.ERF,),
        ("float32",),
        "keeps few digits of a small erf",
        "Where the erf is 0.03700743, OpenVINO gives 0.03700792. Inductor is off by up to 3e-7.",
        _offset_from_one,
    ),
    Quirk(
        "rounded_angle",
        ("iree_llvmcpu", "iree_vulkan"),
        (rules.SINE, rules.COSINE),
        ("float32",),
        "rounds a large angle while it takes whole turns away",
        "The sine of angles up to 10,000 is off by up to 5e-4, which is half a step of the angle.",
        _angle_error,
    ),
    Quirk(
        "rounded_tangent_angle",
        ("iree_llvmcpu", "iree_vulkan"),
        (rules.TANGENT,),
        ("float32",),
        "rounds a large angle while it takes whole turns away",
        "The tangent of angles up to 10,000 is off by 1e-3 of the whole result.",
        _tangent_error,
    ),
    Quirk(
        "sliding_window",
        ("tflite",),
        (rules.LOCAL_NORM,),
        ("float32",),
        "keeps the rounding of values that have left its window",
        "Values near 0.1 that follow values near 100 are off by up to 1% of their size.",
        _left_in_window,
    ),
    Quirk(
        "repeated_old_value",
        ("tflite",),
        (rules.SCATTER_ADD,),
        ("float32",),
        "adds the old value with each update, and takes the extra ones away",
        "7.305154 plus 32 ones is off by more than 5e-5, where one rounding is 2e-6.",
        _old_value_repeated,
    ),
)
NAMES = tuple(quirk.name for quirk in QUIRKS)


def of_backend(
    built_in: str, declared: Iterable[str] = (), is_imported: bool = False
) -> tuple[Quirk, ...]:
    """`built_in` is the built-in backend whose kernels it runs, if there is one."""
    names = {*declared, *(q.name for q in QUIRKS if is_imported and built_in in q.importers)}
    return tuple(q for q in QUIRKS if q.name in names or built_in in q.backends)


def with_losses(quirks: Iterable[Quirk], ops: Collection[tuple[Rule, str]]) -> tuple[Quirk, ...]:
    """Those that give any of these ops, each a rule and a type, a further loss."""
    return tuple(q for q in quirks if q.loss and any(q.covers(*op) for op in ops))


def loss_of(quirks: Iterable[Quirk], rule: Rule, dtype: str, use: Use, roundoff: float) -> Array:
    """How much more than its rule allows each result of an op may be off."""
    losses = (q.loss(use, roundoff) for q in quirks if q.loss and q.covers(rule, dtype))
    return np.asarray(sum(losses, 0.0))
