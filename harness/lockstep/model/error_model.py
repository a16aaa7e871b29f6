"""How far an honest implementation of each op may be from its exact result.

Every size is in units of the op's own roundoff. They describe kinds of algorithm (a sum in any
order, a polynomial for `exp`), not any one backend. Ops go by `Op.kind`, so a StableHLO op counts
as the TensorFlow op that rounds as it does.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.model.ops import Op

EXACT = frozenset(
    """Abs AssignVariableOp BatchToSpaceND Bitcast BroadcastTo Ceil CheckNumerics ClipByValue
    Complex ConcatV2 Conj ConjugateTranspose Const DepthToSpace Diag DiagPart DynamicPartition
    DynamicStitch EnsureShape ExpandDims ExtractImagePatches FakeParam Fill Floor Gather GatherNd
    GatherV2 Imag MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 Max MaxPool MaxPool3D
    MaxPoolV2 Maximum Min Minimum MirrorPad Neg OneHot OnesLike OptionalFromValue OptionalGetValue
    Pack Pad PadV2 PreventGradient ReadVariableOp Real Relu Relu6 Relu6Grad ReluGrad Reshape
    ResizeNearestNeighbor ResourceGather ResourceGatherNd ResourceScatterNdUpdate
    ResourceScatterUpdate ResourceStridedSliceAssign ReverseSequence ReverseV2 Rint Roll Round
    SegmentMax SegmentMin Select SelectV2 Sign Slice Snapshot SpaceToBatchND SpaceToDepth Split
    SplitV Squeeze StopGradient StridedSlice StridedSliceGrad TensorScatterMax TensorScatterMin
    TensorScatterUpdate TensorStridedSliceUpdate Tile TopKV2 Transpose Unique Unpack
    UnsortedSegmentMax UnsortedSegmentMin XlaDynamicSlice XlaDynamicUpdateSlice ZerosLike""".split()
) | frozenset("ArgMax ArgMin Choose RoundAway XlaGather XlaReducePrecision XlaSort".split())
"""Ops that move or pick values. So do those whose name starts with `TensorList`."""

ROUNDED_ONCE = frozenset(
    """Add AddV2 AssignAddVariableOp AssignSubVariableOp BiasAdd Cast LeakyRelu Mul MulNoNan Square
    SquaredDifference Sub""".split()
)
"""IEEE arithmetic, which has no error at all when the result is representable."""

ADDITIONS = frozenset({"Add", "AddV2", "Sub"})

PRODUCTS = frozenset({"Mul", "RealDiv", "Square"})
"""A fused multiply-add may take their results unrounded, while other ops take them rounded."""

SUMS = frozenset(
    """AddN AvgPool AvgPool3D BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAddGrad Conv2D
    Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2
    Cumsum DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput Einsum MatMul Mean ScatterNd SegmentSum SegmentSumV2 Sum
    TensorScatterAdd UnsortedSegmentSum""".split()
)
"""Ops whose every result is a sum of inputs, or of products of inputs."""

DIVISIONS = frozenset("Div DivNoNan FloorDiv LinSpace Range RealDiv Reciprocal Rsqrt Sqrt".split())
"""Off by up to two roundings on a GPU. A representable result must still be exact: any slack there
would be multiplied by a -1e9 mask, or tip a `floor`."""

ELEMENTWISE = DIVISIONS | frozenset(
    "Cos Elu Erf Erfc Exp Expm1 Log Log1p Pow Selu Sigmoid Sin Softplus Softsign Tan Tanh".split()
)
"""Common functions whose every result comes from one value of each input."""

REMAINDERS = frozenset({"FloorMod", "Mod", "TruncateMod"})

EXACT_INPUTS = ROUNDED_ONCE | SUMS | DIVISIONS | REMAINDERS | {"LogSoftmax", "Pow", "Softmax"}
"""Any other op may also act as if its inputs were slightly off (a backward error)."""

INPUT_ERROR = 2.0

# These are computed as a difference from 1, as the logarithm of a sum near 1, or after a shift by a
# multiple of pi, so their error does not shrink with their result.
_ABSOLUTE = frozenset(
    """Cos Digamma Elu Lgamma LogSoftmax Selu Sin SoftmaxCrossEntropyWithLogits Softplus
    SparseSoftmaxCrossEntropyWithLogits Tan""".split()
)

# These exist to be accurate near zero, yet are often built from log(1 + x) or exp(x) - 1. That is
# rounding while it keeps three digits, and a bug once it loses them.
_NEAR_ZERO = frozenset("Asinh Atanh Expm1 Log1p Sinh".split())
_MOST_LOST = 200.0

# Short polynomials are the norm for the inverse trigonometric functions (Vulkan allows them 4096
# ulps), and the special functions take many steps.
_FACTORS = {
    **dict.fromkeys("Acos Angle Asin Atan Atan2".split(), 48.0),
    **dict.fromkeys("Betainc Digamma Igamma Igammac Lgamma Polygamma Zeta".split(), 16.0),
}

# XNNPACK's float16 `exp` gives no subnormals.
_FLUSHING = frozenset({"Exp", "Sigmoid", "Softmax"})

JUMPS = frozenset(
    """Ceil FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Floor
    FloorDiv FloorMod LeakyReluGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 Mod Qr
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV4 Relu6Grad ReluGrad Rint Round SelfAdjointEigV2
    Sign Svd TruncateDiv TruncateMod Choose RoundAway XlaReducePrecision""".split()
)
"""Ops whose float result can jump when an input barely moves. So can any other type's."""

ELIMINATIONS = frozenset({"MatrixDeterminant", "MatrixInverse", "MatrixSolve"})

POOL_GRADIENTS = frozenset({"MaxPool3DGrad", "MaxPoolGrad", "MaxPoolGradV2"})

SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank"})

OPEN_ZERO_SIGN = SUMS | frozenset(
    """ClipByValue Max MaxPool MaxPool3D MaxPoolV2 Maximum Min Minimum Relu Relu6 Relu6Grad ReluGrad
    SegmentMax SegmentMin TopKV2 UnsortedSegmentMax UnsortedSegmentMin XlaSort""".split()
)
"""Ops that may give either +0 or -0: they pick between equal values, or add in any order."""

IN_ORDER_DEVIATION = 0.42
"""The standard deviation of one rounding, in units of the roundoff times the value's size."""


def output_error(own: Op, inputs: Sequence[Array], result: Array, multiplied: bool) -> Array:
    """For an op that is not a sum. `inputs` are its float inputs, and `multiplied` says whether
    its result goes into a product. A complex answer holds the errors of the two parts."""
    op, size, attrs = own.kind, np.abs(result), own.attrs
    if result.dtype.kind == "c" and op in ("Add", "AddV2", "BiasAdd", "Cast", "Sub"):
        return np.asarray(np.abs(result.real) + 1j * np.abs(result.imag))
    if result.dtype.kind == "c" and op in ("Mul", "Square"):
        (a, b), (c, d) = ((np.abs(x.real), np.abs(x.imag)) for x in (inputs[0], inputs[-1]))
        return np.asarray(2 * (a * c + b * d) + 2j * (a * d + b * c))
    if op in ROUNDED_ONCE:
        return np.asarray(size)
    if op in DIVISIONS:
        return np.asarray(2 * size)
    if op in REMAINDERS:
        # A GPU takes x - y * trunc(x / y), which is exact only for whole numbers.
        return np.where(result == np.rint(result), 0, size + np.abs(inputs[0]))
    factor: float | Array = _FACTORS.get(op, 4.0)
    if op in ("Pow", "Softmax"):
        # Both end in exp(t), whose relative error is the absolute error of t.
        factor = factor + np.abs(np.log(np.where(size > 0, size, 1)))
    if "Softmax" in op:
        factor = factor + math.sqrt(inputs[0].shape[-1]) / 2
    elif op in ("Prod", "Cumprod", "L2Loss", "EuclideanNorm"):
        factor = factor + math.sqrt(inputs[0].size / (1 if op == "Cumprod" else result.size))
    elif op.startswith("FusedBatchNorm") and "Grad" not in op and attrs["is_training"]:
        # The variance may be taken as E[x^2] - E[x]^2, which cancels.
        x, size = inputs[0], size + np.abs(inputs[2]).max()  # The offset may cancel the rest.
        factor = factor + math.sqrt(x.size / inputs[1].size) * np.mean(x**2) / np.var(x)
    # TensorFlow writes GELU as x * erfc(...), but it is defined, and fused elsewhere, with 1 + erf.
    absolute: bool | Array = op in _ABSOLUTE or (op == "Erfc" and multiplied)
    if op in ("Sin", "Tan"):  # Just above zero there is no multiple of pi to shift by.
        absolute = np.where(inputs[0].real < 0, 1, np.minimum(1, np.abs(inputs[0])))
    error = factor * (size + (np.minimum(1, _MOST_LOST * size) if op in _NEAR_ZERO else absolute))
    if op in ("Svd", "SelfAdjointEigV2") and result.ndim < inputs[0].ndim:
        # Iterating stops at a tolerance that is relative to the largest value.
        error = error + 8 * size.max(-1, keepdims=True)
    if op in ELIMINATIONS:
        error = error + _elimination_error(inputs[0], size)
    if op in _FLUSHING and own.output_types[0].name == "float16":
        error = error + flushed(op, size) * 2.0**11
    if op.startswith("FakeQuant"):
        # A step is counted from the range's lower end, so even zero may come back rounded.
        ends = [np.abs(x).max() for x in inputs[1:]] or [attrs["min"], attrs["max"]]
        error = error + 8 * max(map(abs, ends))
    if op == "LRN":
        error = error + _sliding_sum_error(own, inputs[0]) * size
    if op.startswith("Resize"):
        # The position of each sample is rounded too, and positions grow with the image.
        error = error + max(inputs[0].shape[1:3]) * np.std(inputs[0])
    return np.asarray(error)


def _elimination_error(matrix: Array, size: Array) -> Array:
    """Gaussian elimination loses digits in proportion to the matrix's condition number."""
    if not (matrix.size and np.isfinite(matrix).all()):
        return np.zeros(())
    condition = np.nan_to_num(np.linalg.cond(matrix, "fro").real, posinf=0)
    if size.ndim < matrix.ndim:
        return np.asarray(condition * size)
    typical = np.sqrt(np.mean(size**2, (-2, -1), keepdims=True) / matrix.shape[-1])
    return np.asarray(np.asarray(condition)[..., None, None] * typical)


def _sliding_sum_error(op: Op, x: Array) -> Array:
    """LRN may add each square to a running total, and later subtract it. Large ones leave their
    rounding behind. The answer is relative to the result."""
    alpha, beta, bias = (abs(op.attrs[name]) for name in ("alpha", "beta", "bias"))
    squares = x * x
    left_behind = math.sqrt(x.shape[-1]) * np.maximum.accumulate(squares, -1)
    return np.asarray(beta * alpha * left_behind / (bias + alpha * squares))


def flushed(op: str, size: Array) -> Array:
    """What each float16 result loses, or gains, if `exp` gives zero in place of a subnormal."""
    if op != "Softmax":
        return np.where(size < 1.1 * 2.0**-14, size, 0)
    lost = np.where(size < 1.1 * 2.0**-14 * size.max(-1, keepdims=True), size, 0)
    return np.asarray(lost + size * lost.sum(-1, keepdims=True))


ABSORBING = {
    "Softmax": "adds in a poor order",
    "LogSoftmax": "adds in a poor order",
    "Sigmoid": "keeps few digits of a small result",
}


def absorbed(op: str, result: Array, roundoff: float) -> Array:
    """What an op loses at most in each result, by adding small terms to a large one.

    A softmax that adds in order rounds each small term by up to its own size, and all the same way.
    ONNX Runtime's sigmoid is 0.5 plus a fraction.
    """
    if op == "Sigmoid":
        return np.full(result.shape, 3 * roundoff)
    shares = np.exp(result) if op == "LogSoftmax" else result
    lost = np.minimum(shares, roundoff).sum(-1, keepdims=True)
    return np.asarray(lost * (np.ones_like(result) if op == "LogSoftmax" else result))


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


def term_count(
    op: str, inputs: Sequence[Array], result: Array, window: Sequence[int]
) -> int | None:
    """The number of terms in an average. `None` for a plain sum, where ones count them."""
    counts: dict[str, Callable[[], int]] = {
        "Mean": lambda: inputs[0].size // result.size,
        "AvgPool": lambda: math.prod(window),
        "AvgPool3D": lambda: math.prod(window),
    }
    return max(counts[op](), 1) if op in counts else None
