"""Every new version of a standard op since opset 7, and whether a node can be carried across it.

A version that is not listed as harmless or respelled stops the opset, in both directions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxfuse.graph.schemas import schema_at

_REDUCE = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
ReduceProd ReduceSumSquare"""
# These get a new version for each new element type.
_ANY_TYPE = """Cast CastLike Constant ConstantOfShape Flatten Identity If Loop Pad Reshape Scan
Shape Size Squeeze Transpose Unsqueeze"""


def _versions(table: Mapping[int, str]) -> frozenset[tuple[str, int]]:
    return frozenset((op, opset) for opset, ops in table.items() for op in ops.split())


# An old node means the same. The types, attributes and inputs of a node are checked by schema.
HARMLESS = _versions(
    {
        8: "Max MaxPool Mean Min Sum",
        9: "Cast Constant Flatten Gemm Greater Less MatMul PRelu",
        10: "AveragePool Dropout MaxPool",
        11: f"""ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace
            Equal Flatten Gather Gemm Hardmax If LogSoftmax Loop LpPool MaxPool MaxUnpool
            NonMaxSuppression {_REDUCE} ReduceSum Scan Slice Softmax Split Squeeze TopK
            Unsqueeze""",
        12: "ArgMax ArgMin Clip Constant GatherND Max MaxPool Min Pow ReduceMax ReduceMin",
        13: f"""Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace DequantizeLinear
            Div Dropout Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm
            Greater Identity If IsNaN LRN Less Log Loop MatMul Max Mean MeanVarianceNormalization
            Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow QuantizeLinear Reciprocal
            {_REDUCE} Relu Reshape ScatterElements ScatterND Shape Sigmoid Sign Size Slice
            SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh Tile Transpose""",
        14: "Add BatchNormalization CumSum Div GRU Identity LSTM Mul RNN Relu Reshape Sub",
        15: "BatchNormalization Pow Shape",
        16: """GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements
            ScatterND Where""",
        18: "LpPool OptionalGetElement OptionalHasElement Pad Resize ScatterElements ScatterND",
        19: """AveragePool Cast CastLike Constant DequantizeLinear Equal Identity If Loop Pad
            QuantizeLinear Reshape Resize Scan Shape Size""",
        20: "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin",
        21: f"{_ANY_TYPE} DequantizeLinear QLinearMatMul QuantizeLinear",
        22: """Acos Acosh Asin Asinh Atan Atanh AveragePool Bernoulli Conv ConvTranspose Cos Cosh
            DeformConv Det Dropout Elu EyeLike GRU GlobalAveragePool GlobalLpPool GlobalMaxPool
            GridSample HardSigmoid HardSwish InstanceNormalization LSTM LpNormalization LpPool
            MaxPool MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN
            RandomNormal RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin
            Sinh Softplus Softsign Tan ThresholdedRelu""",
        23: f"{_ANY_TYPE} DequantizeLinear QuantizeLinear",
        24: f"{_ANY_TYPE} Attention DequantizeLinear QuantizeLinear SplitToSequence TopK",
        25: f"{_ANY_TYPE} Attention DequantizeLinear QuantizeLinear",
        27: "Range",
        28: """Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional
            OptionalGetElement OptionalHasElement QuantizeLinear ReduceLogSum ReduceLogSumExp
            ReverseSequence SpaceToDepth Unique""",
        29: """CausalConvWithState GatherND Gemm HammingWindow MeanVarianceNormalization
            ScatterElements ScatterND""",
    }
)
# `respelling` writes the node anew.
RESPELLED = _versions(
    {
        9: "BatchNormalization Upsample",
        10: "Slice TopK Upsample",
        11: "Clip Pad Resize",
        12: "Dropout",
        13: "Hardmax LogSoftmax ReduceSum Resize Softmax Split Squeeze Unsqueeze",
        16: "RoiAlign",
        18: f"{_REDUCE} Split",
        20: "GridSample",
    }
)
# The meaning changed, in a way that is not carried over.
BARRIERS = _versions(
    {
        9: "Scan",
        11: "OneHot Scatter",
        20: "DFT",
        21: "GroupNormalization",
        28: "BitShift Mod",
        29: "LinearAttention",
    }
)
# Experimental ops that onnx dropped, and that onnxruntime runs below opset 10.
DROPPED_AT_10 = frozenset(
    [
        "Affine",
        "Crop",
        "DynamicSlice",
        "GRUUnit",
        "GivenTensorFill",
        "ImageScaler",
        "ParametricSoftplus",
        "Scale",
        "ScaledTanh",
    ]
)
# onnxruntime's own, which it runs at every opset.
UNVERSIONED = frozenset({"SimplifiedLayerNormalization"})


def versions(op: str, low: int, high: int) -> Iterator[int]:
    """The opsets above `low`, up to `high`, that have a new version of the op."""
    for opset in range(low + 1, high + 1):
        schema = schema_at(op, opset)
        if schema and schema.since_version == opset and schema_at(op, opset - 1):
            yield opset


def is_known(op: str, version: int) -> bool:
    return (op, version) in HARMLESS or (op, version) in RESPELLED
