"""The rule by which each of TensorFlow's ops rounds, its role and its traits."""

import functools
import re

from lockstep.ir import rules as r
from lockstep.ir.ops import Role, Trait
from lockstep.ir.rules import Rule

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
    r.FUNCTION: """Acosh Case ComplexAbs Cosh EluGrad If Inv NextAfter ReciprocalGrad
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
    r.SIGN: "Sign",
    r.ARGMAX: "ArgMax",
    r.ARGMIN: "ArgMin",
    r.TOP_K: "TopKV2",
    r.CHOOSE: "MaxPoolWithArgmax Unique UniqueV2 UniqueWithCounts",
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
    r"Random(?!GetAlg|GetKeyCounter|GammaGrad)|TruncatedNormal|Multinomial|Sampler$"
    r"|Stateful(Uniform|StandardNormal)|StatelessShuffle|SampleDistorted|Fractional(Avg|Max)Pool$"
)
_SEEDED = "Stateless", "RandomIndexShuffle"

_ROLES = {
    **dict.fromkeys(["Identity", "IdentityN", "NoOp", "PrintV2"], Role.FORWARD),
    "Const": Role.CONSTANT,
    "ReadVariableOp": Role.READ,
    "AssignVariableOp": Role.WRITE,
    "PartitionedCall": Role.CALL,
    "If": Role.IF,
    "Case": Role.CASE,
    "While": Role.LOOP,
}

_TRAITS = {
    Trait.CONVERTS: "Cast",
    # TensorFlow's Python code computes axes and shapes from constants with these.
    Trait.FOLDS_INDICES: """AddV2 Cast ConcatV2 ExpandDims Fill FloorDiv FloorMod GatherV2 Maximum
        Minimum Mul Neg Pack Prod Range Reshape Slice Squeeze StridedSlice Sub Unpack""",
    Trait.ONLY_READS: "ResourceGather ResourceGatherNd VariableShape",
    Trait.PASSES_FIRST: """BroadcastTo Cast CheckNumerics ClipByValue EnsureShape ExpandDims
        FloorMod Gather GatherNd GatherV2 Mod Pad PadV2 Reshape ReverseSequence ReverseV2 Roll Slice
        Snapshot SplitV Squeeze StopGradient StridedSlice TensorListFromTensor TensorListGetItem
        Tile Transpose Unique Unpack XlaDynamicSlice XlaGather""",
    Trait.PASSES_ALL: "ConcatV2 Maximum Minimum Pack Select SelectV2 Split",
    Trait.PICKS: "GatherV2 Slice Split SplitV StridedSlice Unpack",
    Trait.INDEXES: """Gather GatherNd GatherV2 OneHot ResourceGather ResourceGatherNd
        ResourceScatterAdd ResourceScatterUpdate ScatterNd SparseSoftmaxCrossEntropyWithLogits
        TensorScatterAdd TensorScatterUpdate UnsortedSegmentMax UnsortedSegmentMin
        UnsortedSegmentSum XlaGather""",
    Trait.IGNORES_VALUES: "OnesLike Rank Shape ShapeN Size ZerosLike",
    Trait.NOT_EQUAL: "NotEqual",
}


def _plain(op_type: str) -> str:
    """`While` for `StatelessWhile`, and so on."""
    return op_type.removeprefix("Stateless").removeprefix("Stateful")


@functools.cache
def role_named(op_type: str) -> Role:
    return _ROLES.get(_plain(op_type), Role.COMPUTE)


@functools.cache
def traits_named(op_type: str) -> Trait:
    return Trait(sum(trait.value for trait, ops in _TRAITS.items() if op_type in ops.split()))


@functools.cache
def rule_named(op_type: str) -> Rule | None:
    if _DRAWS.search(op_type):
        return r.SEEDED_DRAW if op_type.startswith(_SEEDED) else r.FRESH_DRAW
    if op_type.startswith("TensorList"):
        return r.MOVE
    is_update = op_type.startswith(("ResourceApply", "ResourceScatter", "ResourceSparseApply"))
    return _RULES.get(_plain(op_type), r.FUNCTION if is_update else None)
