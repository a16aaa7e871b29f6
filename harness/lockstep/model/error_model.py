"""How far an honest implementation of each op may be from its exact result.

Every size is in units of the op's own roundoff. They describe kinds of algorithm (a sum in any
order, a polynomial for `exp`), not any one backend.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.model.graph import NodeDef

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
)
"""Ops that move or pick values. So do those whose name starts with `TensorList`."""

ROUNDED_ONCE = frozenset(
    "Add AddV2 BiasAdd Cast LeakyRelu Mul MulNoNan Square SquaredDifference Sub".split()
)
"""IEEE arithmetic, which has no error at all when the result is representable."""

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

_REMAINDERS = frozenset({"FloorMod", "Mod", "TruncateMod"})

EXACT_INPUTS = ROUNDED_ONCE | SUMS | DIVISIONS | _REMAINDERS | {"LogSoftmax", "Pow", "Softmax"}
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


def output_error(node: NodeDef, inputs: Sequence[Array], result: Array) -> Array:
    """For an op that is not a sum. `inputs` are its float inputs."""
    op, size = node.op, np.abs(result)
    if op in ROUNDED_ONCE:
        return np.asarray(size)
    if op in DIVISIONS:
        return np.asarray(2 * size)
    if op in _REMAINDERS:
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
    elif op.startswith("FusedBatchNorm") and "Grad" not in op and _training(node):
        # The variance may be taken as E[x^2] - E[x]^2, which cancels.
        x = inputs[0]
        factor = factor + math.sqrt(x.size / inputs[1].size) * np.mean(x**2) / np.var(x)
    # TensorFlow writes GELU with erfc, but it is defined, and fused elsewhere, with 1 + erf.
    absolute = op in _ABSOLUTE or (op == "Erfc" and "gelu" in node.name.lower())
    error = factor * (size + (np.minimum(1, _MOST_LOST * size) if op in _NEAR_ZERO else absolute))
    if op.startswith("Resize"):
        # The position of each sample is rounded too, and positions grow with the image.
        error = error + max(inputs[0].shape[1:3]) * np.std(inputs[0])
    return np.asarray(error)


def _training(node: NodeDef) -> bool:
    return "is_training" not in node.attr or bool(node.attr["is_training"].b)


def sum_error(total: Array, squares: Array, count: Array, roundoff: float, gain: float) -> Array:
    """For a sum of `count` terms whose squares add up to `squares`, in the worst order.

    Each addition rounds the running total, so the errors add up like a random walk. Terms that
    are all alike round the same way every time, and then the errors add up in a straight line.
    """
    size, count = np.abs(total), np.maximum(count, 1)
    walk = np.sqrt(count) * np.hypot(size / math.sqrt(3), np.sqrt(squares / 2))
    alike = squares / count - (size / count) ** 2 < (roundoff * size) ** 2 + 1e-12 * squares / count
    return np.asarray(walk + size + np.where(alike, count * size / (3 * gain), 0))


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
