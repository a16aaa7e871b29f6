"""The rule by which each of TensorFlow's ops rounds. A StableHLO op goes by its `Op.kind`."""

import functools
import re
from typing import Any

from lockstep.ir import rules as r
from lockstep.ir.rules import Kind, Rule
from lockstep.sources.tensorflow.ops import Op
from lockstep.sources.tensorflow.stablehlo_ops import StableHloOp

_OPS = {
    r.MOVE: """Abs AssignVariableOp BatchToSpace BatchToSpaceND BroadcastTo CheckNumerics Complex
        ConcatV2 Conj ConjugateTranspose Const DepthToSpace Diag DiagPart DynamicPartition
        DynamicStitch EnsureShape ExtractImagePatches ExtractVolumePatches FakeParam Fill Gather
        GatherNd GatherV2 Imag InplaceUpdate MatrixBandPart MatrixDiag MatrixDiagPart
        MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV3 MirrorPad Neg OneHot OnesLike
        OptionalFromValue OptionalGetValue Pack Pad PadV2 ParallelDynamicStitch
        PlaceholderWithDefault PreventGradient ReadVariableOp Real ResizeNearestNeighbor
        ResourceGather ResourceGatherNd ResourceScatterNdUpdate ResourceScatterUpdate
        ResourceStridedSliceAssign ReverseSequence ReverseV2 Roll Select SelectV2 Slice Snapshot
        SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV StopGradient StridedSlice
        StridedSliceGrad TensorScatterMax TensorScatterMin TensorScatterUpdate
        TensorStridedSliceUpdate Tile Unpack XlaDynamicSlice XlaDynamicUpdateSlice XlaGather
        ZerosLike Rank Shape ShapeN Size""",
    r.RESHAPE: "ExpandDims Reshape Squeeze",
    r.TRANSPOSE: "Transpose",
    r.PICK: """ClipByValue Max MaxPool MaxPool3D MaxPoolV2 Maximum Min Minimum NthElement Relu Relu6
        SegmentMax SegmentMaxV2 SegmentMin SegmentMinV2 UnsortedSegmentMax UnsortedSegmentMin
        XlaSort""",
    r.BITCAST: "Bitcast",
    r.LOOKUP: "LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2",
    r.TABLE_WRITE: """InitializeTableFromDataset InitializeTableFromTextFileV2 InitializeTableV2
        LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2""",
    r.ADD: "Add AddV2",
    r.SUBTRACT: "Sub",
    r.MULTIPLY: "Mul",
    r.SQUARE: "Square",
    r.ARITHMETIC: """AssignAddVariableOp AssignSubVariableOp BiasAdd LeakyRelu MulNoNan
        SquaredDifference""",
    r.CAST: "Cast",
    r.DIVIDE: "RealDiv",
    r.ROOT: "Div DivNoNan LinSpace Range Reciprocal Rsqrt Sqrt",
    r.FUNCTION: """Acosh Case ComplexAbs ComplexSign Cosh EluGrad If Inv NextAfter ReciprocalGrad
        RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad While Xdivy
        Xlog1py Xlogy""",
    r.ELEMENTWISE: "Erf Log Softsign Tanh",
    r.EXP: "Exp",
    r.POWER: "Pow",
    r.SIGMOID: "Sigmoid",
    r.ERFC: "Erfc",
    r.SHIFTED: "Elu Selu Softplus",
    r.SINE: "Sin",
    r.COSINE: "Cos",
    r.TANGENT: "Tan",
    r.LOG1P: "Expm1 Log1p",
    r.HYPERBOLIC: "Asinh Atanh Sinh",
    r.ANGLE: "Acos Angle Asin Atan",
    r.ATAN2: "Atan2",
    r.SPECIAL: "Betainc Igamma Igammac Polygamma Zeta",
    r.LOG_GAMMA: "Digamma Lgamma",
    r.SOFTMAX: "Softmax",
    r.LOG_SOFTMAX: "LogSoftmax",
    r.CROSS_ENTROPY: "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    r.REDUCTION: "EuclideanNorm L2Loss Prod",
    r.RUNNING_PRODUCT: "Cumprod",
    r.BATCH_NORM: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    r.BATCH_NORM_GRADIENT: "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
    r.LOCAL_NORM: "LRN",
    r.RESIZE: """ResizeArea ResizeBicubic ResizeBicubicGrad ResizeBilinear ResizeBilinearGrad
        ResizeNearestNeighborGrad""",
    r.ELIMINATION: "MatrixDeterminant MatrixInverse MatrixSolve",
    r.SVD: "Svd",
    r.EIGH: "SelfAdjointEigV2",
    r.QR: "Qr",
    r.SUM: "BiasAddGrad Sum",
    r.SUM_IN_OWN_TYPE: "Cumsum ScatterNd SegmentSum SegmentSumV2 UnsortedSegmentSum",
    r.SUM_OF_TENSORS: "AddN",
    r.SCATTER_ADD: "TensorScatterAdd",
    r.MEAN: "Mean",
    r.AVERAGE_POOL: "AvgPool AvgPool3D",
    r.MATMUL: "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul",
    r.CONTRACTION: """Conv Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D
        Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
        DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Einsum""",
    r.COMPARE: "Greater GreaterEqual Less LessEqual",
    r.EQUAL: "Equal NotEqual",
    r.FLOOR: "Floor",
    r.CEIL: "Ceil",
    r.ROUND: "Rint Round",
    r.ROUND_AWAY: "RoundAway",
    r.SIGN: "Sign",
    r.ARGMAX: "ArgMax",
    r.ARGMIN: "ArgMin",
    r.TOP_K: "TopKV2",
    r.CHOOSE: "Choose MaxPoolWithArgmax Unique UniqueV2 UniqueWithCounts",
    r.FLOOR_DIVIDE: "FloorDiv",
    r.TRUNCATE_DIVIDE: "TruncateDiv",
    r.FLOOR_REMAINDER: "FloorMod",
    r.TRUNCATE_REMAINDER: "Mod TruncateMod",
    r.FAKE_QUANTISE: """FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsPerChannel""",
    r.QUANTISE: "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4",
    r.NARROW: "XlaReducePrecision",
    r.RELU_GRADIENT: "Relu6Grad ReluGrad",
    r.LEAKY_GRADIENT: "LeakyReluGrad",
    r.POOL_GRADIENT: "MaxPool3DGrad MaxPoolGrad MaxPoolGradV2",
    r.OPAQUE: "EagerPyFunc PyFunc PyFuncStateless XlaCallModule",
}
_RULES = {op: rule for rule, ops in _OPS.items() for op in ops.split()}

_DRAWS = re.compile(
    r"stablehlo\.rng|Random(?!GetAlg|GetKeyCounter|GammaGrad)|TruncatedNormal|Multinomial|Sampler$"
    r"|Stateful(Uniform|StandardNormal)|StatelessShuffle|SampleDistorted|Fractional(Avg|Max)Pool$"
)
_SEEDED = "Stateless", "stablehlo.rng_bit", "RandomIndexShuffle"


def is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


@functools.cache
def rule_named(op_type: str) -> Rule | None:
    if _DRAWS.search(op_type):
        return r.SEEDED_DRAW if op_type.startswith(_SEEDED) else r.FRESH_DRAW
    if op_type.startswith("TensorList"):
        return r.MOVE
    is_update = op_type.startswith(("ResourceApply", "ResourceScatter", "ResourceSparseApply"))
    return _RULES.get(op_type, r.FUNCTION if is_update else None)


def is_random(op_type: str) -> bool:
    return bool((rule := rule_named(op_type)) and rule.kind is Kind.RANDOM)


def rule_of(op: Op) -> Rule:
    rule = rule_named(op.type) or rule_named(op.kind)
    if isinstance(op, StableHloOp) and _leaves_order_open(op):
        return r.UNSTABLE_ARGSORT if rule is r.TOP_K else r.UNSTABLE_SORT
    if rule is r.SUM and isinstance(op, StableHloOp):
        return r.SUM_IN_OWN_TYPE  # The body of the reduce says so.
    if rule and rule is not r.CAST:
        return rule
    taken, made = ([*map(is_float, types)] for types in (op.input_types, op.output_types))
    if any(taken) and made and not any(made):
        if rule is r.CAST and op.output_types[0].is_integer and op.input_types[0].is_floating:
            return r.TRUNCATE
        return r.CHOOSE if any(taken[1:]) else r.TEST
    return rule or (r.UNLISTED if any(taken) or any(made) else r.MOVE)


def decides(op: Op, rule: Rule) -> bool:
    """Whether its answer may jump when an input barely moves, or is open in some other way."""
    return rule in r.UNSTABLE_SORTS or bool(rule.decision and any(map(is_float, op.input_types)))


def _leaves_order_open(op: StableHloOp) -> bool:
    """For a sort that is not stable, and that has a payload which it does not compare."""
    own = op.instruction
    if op.type != "stablehlo.sort" or own.attrs.get("is_stable"):
        return False
    region = own.regions[0]
    used = {operand for inner in region.instructions for operand in inner.operands}
    return not used.issuperset(region.arguments[: 2 * len(own.results)])
