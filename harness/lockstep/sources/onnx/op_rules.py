"""The rule by which each ONNX op rounds, and its traits. See `definitions` for the other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, DType
from lockstep.ir import rules as r
from lockstep.ir.ops import Trait, traits_by_op
from lockstep.ir.rules import Rule
from lockstep.sources.onnx.kernels import is_tiny, softmax_axes
from lockstep.sources.onnx.nodes import Facts

_OPS = {
    r.MOVE: """Abs CenterCropPad Compress Concat ConcatFromSequence ConstantOfShape DepthToSpace
        Expand EyeLike Gather GatherElements GatherND MaxUnpool Neg OneHot Optional
        OptionalGetElement OptionalHasElement Pad ReverseSequence SequenceAt SequenceConstruct
        SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Size Slice SpaceToDepth
        Split SplitToSequence TensorScatter Tile Trilu Where ai.onnx.ml.ArrayFeatureExtractor
        ai.onnx.ml.ZipMap lockstep.Lengths lockstep.Saturate lockstep.Spread""",
    r.RESHAPE: "Flatten Identity Reshape Squeeze Unsqueeze",
    r.TRANSPOSE: "Transpose",
    r.PICK: "Clip GlobalMaxPool Max Min ReduceMax ReduceMin Relu",
    r.BITCAST: "BitCast",
    r.ADD: "Add",
    r.SUBTRACT: "Sub",
    r.MULTIPLY: "Mul",
    r.ARITHMETIC: "DequantizeLinear LeakyRelu PRelu com.microsoft.DequantizeLinear",
    r.CAST: "Cast CastLike",
    r.DIVIDE: "Div",
    r.ROOT: "Reciprocal Sqrt",
    r.FUNCTION: "Acosh Cosh",
    r.ELEMENTWISE: "Log Softsign Tanh",
    r.ERF: "Erf",
    r.EXP: "Exp",
    r.POWER: "Pow",
    r.SIGMOID: "Sigmoid",
    r.SHIFTED: "Celu Elu Selu Softplus",
    r.SINE: "Sin",
    r.COSINE: "Cos",
    r.TANGENT: "Tan",
    r.LOG1P: "Expm1 Log1p",
    r.HYPERBOLIC: "Asinh Atanh Sinh",
    r.ANGLE: "Acos Asin Atan",
    r.SOFTMAX: "Softmax",
    r.LOG_SOFTMAX: "LogSoftmax",
    r.REDUCTION: "ReduceProd",
    r.RUNNING_PRODUCT: "CumProd",
    r.LOCAL_NORM: "LRN",
    r.RESAMPLE: "GridSample Resize RoiAlign Upsample",
    r.FOURIER: "DFT STFT",
    r.ELIMINATION: "Det",
    r.SUM: "CumSum ReduceSum",
    r.SUM_OF_TENSORS: "Sum",
    r.MEAN: "GlobalAveragePool ReduceMean",
    r.AVERAGE_POOL: "AveragePool",
    r.MATMUL: "MatMul",
    r.CONTRACTION: "Conv ConvTranspose Einsum Gemm",
    r.COMPARE: "Greater GreaterOrEqual Less LessOrEqual",
    r.EQUAL: "Equal",
    r.FLOOR: "Floor",
    r.CEIL: "Ceil",
    r.ROUND: "Round",
    r.SIGN: "Sign",
    r.ARGMAX: "ArgMax",
    r.ARGMIN: "ArgMin",
    r.CHOOSE: "Hardmax NonMaxSuppression Unique",
    r.TEST: "IsInf IsNaN NonZero",
    r.UNLISTED: "Range",
    r.FRESH_DRAW: """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
}
_RULES = {op: rule for rule, ops in _OPS.items() for op in ops.split()}

_TRAITS = {
    Trait.CONVERTS | Trait.FOLDS: "Cast",
    Trait.FOLDS_INDICES: "Concat Gather Reshape Slice Squeeze Unsqueeze",
    Trait.PASSES_FIRST: """Cast Clip Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze
        Tile Transpose Unsqueeze""",
    Trait.PASSES_ALL: "Concat Max Min Where",
    Trait.PICKS: "Gather Slice Split",
    Trait.INDEXES: "Gather GatherElements GatherND OneHot com.microsoft.EmbedLayerNormalization",
    Trait.IGNORES_VALUES: "Shape Size",
}
_TRAITS_OF = traits_by_op(_TRAITS)

_SCATTERS = {"none": r.MOVE, "max": r.PICK, "min": r.PICK, "add": r.SCATTER_ADD, "mul": r.UNLISTED}


def traits_of(facts: Facts) -> Trait:
    return _TRAITS_OF.get(facts.type, Trait(0))


def rule_of(facts: Facts, types: Sequence[DType], literals: Mapping[str, Array]) -> Rule | None:
    """`None` if it is not listed. `types` are those of its inputs and results."""
    name, own, rule = facts.type, facts.attrs, _RULES.get(facts.type)
    if any(map(is_tiny, types)) and not (rule and rule.kind is r.Kind.MOVEMENT):
        return r.OPAQUE  # It saturates, which float64 would not.
    match name:
        case "Gemm" if own["alpha"] != 1 or own["beta"] != 1:
            return None
        case "Conv" | "ConvTranspose" | "Gemm" if facts.has_input(2):
            return r.CONTRACTION_WITH_BIAS
        case "BatchNormalization" if not own.get("training_mode"):
            return r.BATCH_NORM if own.get("spatial", 1) else r.UNLISTED
        case "MaxPool":
            return r.CHOOSE if facts.has_output(1) else r.PICK
        case "Resize" | "Upsample" if own["mode"] == "nearest":
            return r.MOVE
        case "GridSample" if own["mode"] == "nearest":
            return r.CHOOSE
        case "Mod":
            return r.TRUNCATE_REMAINDER if own["fmod"] else r.FLOOR_REMAINDER
        case "Scatter" | "ScatterElements" | "ScatterND":
            return _SCATTERS.get(own.get("reduction", "none"), r.UNLISTED)
        case "TopK" if own["axis"] == -1:
            return r.TOP_K
        case "Dropout" if facts.has_input(2):
            is_training = np.any(literals.get(facts.node.input[2], True))
            return r.FRESH_DRAW if is_training else r.MOVE
        case "Dropout":
            return r.MOVE
    return rule


def attrs_of(facts: Facts) -> dict[str, Any]:
    """The attributes that its rule reads."""
    own = facts.attrs
    match facts.type:
        case "Softmax" | "LogSoftmax":
            return {"along": softmax_axes(facts)}
        case "AveragePool":
            return {"ksize": own["kernel_shape"]}
        case "BatchNormalization":
            return {"epsilon": own["epsilon"], "feature_index": 1}
    return {}
