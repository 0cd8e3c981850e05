"""Ops that compute new values: sums, products, normalizations and pointwise functions."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute
from requant.grid import Interval
from requant.ops import intervals
from requant.ops.intervals import Image, gated, rising, stepping, within
from requant.ops.rule import ACTIVATION, OPAQUE, Kind, Rule, Scaling, Table, Trait, rows


def _leak(span: Interval, slope: float) -> Interval:
    return Interval(*(end * slope if end < 0 else end for end in span))


def _slope(node: ir.Node) -> float:
    return float(attribute(node, "alpha", 0.01))


def _function(image: Image, gain: float | None = None) -> Rule:
    return Rule(Kind.OPAQUE, gain=gain, image=image)


_LEAKY_RELU = Rule(
    Kind.OPAQUE,
    Scaling.LINEAR,
    when=lambda node: 0 < _slope(node) <= 1,
    condition="a slope from 0 to 1",
    gain=1,
    image=lambda node, inputs: _leak(inputs[0], _slope(node)),
    preimage=lambda node, window: _leak(window, 1 / _slope(node)),
)
_LAYER = Rule(Kind.CONTRACT, Scaling.PRODUCT, data=(0, 1))
_SUM = Rule(Kind.SUM, Scaling.LINEAR, data=None, gain=1, image=intervals.total)
_MEAN = Rule(Kind.SUM, Scaling.LINEAR, gain=1, image=intervals.average)
_NORM = Rule(Kind.NORMALIZE, Scaling.INVARIANT)
_ARITHMETIC = ACTIVATION | Trait.FOLDABLE
_JUMPS = Trait.ELEMENTWISE | Trait.DISCONTINUOUS
_COMPARISON = Trait.DISCONTINUOUS | Trait.COMPARES

WITHOUT_CONSTANTS: Table = {
    **rows("Add", _SUM, traits=_ARITHMETIC | Trait.FIXED_POINT),
    **rows("Sub", replace(_SUM, image=intervals.difference), traits=_ARITHMETIC | Trait.FIXED_POINT),
    **rows("Mul", replace(_LAYER, data=None, image=intervals.product), traits=_ARITHMETIC | Trait.FIXED_POINT),
    **rows("Div", replace(OPAQUE, scaling=Scaling.QUOTIENT, image=intervals.quotient), traits=_ARITHMETIC),
    **rows("Neg", Rule(Kind.OPAQUE, Scaling.LINEAR, gain=1), traits=_ARITHMETIC),
    **rows("BatchNormalization", Rule(Kind.OPAQUE), traits=Trait.FIXED_POINT | Trait.IMAGE),
}
"""The rows that apply to these ops when they are not scale ops."""

TABLE: Table = {
    **rows("Conv ConvTranspose", _LAYER, traits=Trait.IMAGE),
    **rows("Gemm MatMul", _LAYER),
    **rows("GRU LSTM RNN", traits=Trait.RECURRENT),
    **rows("Sum", _SUM, traits=Trait.ELEMENTWISE | Trait.FIXED_POINT),
    **rows("AveragePool GlobalAveragePool", _MEAN, traits=Trait.FIXED_POINT | Trait.IMAGE),
    **rows("ReduceMean", _MEAN),
    **rows("ReduceSum CumSum", Rule(Kind.SUM, Scaling.LINEAR, image=intervals.accumulated)),
    **rows("ReduceL1", _function(intervals.summed_magnitudes(1))),
    **rows("ReduceL2", _function(intervals.summed_magnitudes(2, root=2)), traits=Trait.POWERS),
    **rows("ReduceSumSquare", _function(intervals.summed_magnitudes(2)), traits=Trait.POWERS),
    **rows("GlobalLpPool LpPool MeanVarianceNormalization ReduceLogSumExp ReduceProd", traits=Trait.POWERS),
    **rows("LRN", traits=Trait.POWERS | Trait.IMAGE),
    **rows("LpNormalization", _function(within(-1, 1)), traits=Trait.POWERS),
    **rows("LayerNormalization RMSNormalization", replace(_NORM, image=intervals.normalized(None))),
    **rows("InstanceNormalization", replace(_NORM, image=intervals.normalized(2)), traits=Trait.IMAGE),
    **rows("GroupNormalization", replace(_NORM, image=intervals.normalized(1))),
    **rows("Softmax", _function(within(0, 1), gain=0.5)),
    **rows("LeakyRelu", _LEAKY_RELU, Rule(Kind.OPAQUE, Scaling.LINEAR), traits=ACTIVATION),
    **rows("PRelu", Rule(Kind.OPAQUE, Scaling.LINEAR, image=intervals.sloped), traits=Trait.ELEMENTWISE),
    **rows("Sigmoid", _function(within(0, 1), gain=0.25), traits=ACTIVATION),
    **rows("HardSigmoid", _function(within(0, 1)), traits=ACTIVATION),
    **rows("Tanh", _function(within(-1, 1), gain=1), traits=ACTIVATION),
    **rows("Softsign", _function(within(-1, 1)), traits=ACTIVATION),
    **rows("Erf", _function(within(-1, 1), gain=2 / math.sqrt(math.pi)), traits=ACTIVATION),
    **rows("Gelu", _function(gated(-0.171), gain=1.13), traits=ACTIVATION),
    **rows("HardSwish", _function(gated(-0.375), gain=1.5), traits=ACTIVATION),
    **rows("Mish", _function(gated(-0.309), gain=1.09), traits=ACTIVATION),
    **rows("Softplus", _function(rising(lambda x: np.logaddexp(0, x))), traits=ACTIVATION),
    **rows("Celu Elu Selu Swish", traits=ACTIVATION),
    **rows("Sin Cos", _function(within(-1, 1), gain=1), traits=Trait.ELEMENTWISE),
    **rows("Exp", _function(rising(np.exp)), traits=Trait.ELEMENTWISE),
    **rows("Log", _function(rising(lambda x: np.log(max(x, 0.0)))), traits=Trait.ELEMENTWISE),
    **rows("Sqrt", _function(intervals.power), traits=Trait.ELEMENTWISE | Trait.FOLDABLE),
    **rows("Pow Reciprocal", replace(OPAQUE, image=intervals.power), traits=Trait.ELEMENTWISE),
    **rows("Acos Acosh Asin Asinh Atan Atanh Cosh Mean Shrink Sinh Tan ThresholdedRelu", traits=Trait.ELEMENTWISE),
    **rows("com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu", traits=Trait.ELEMENTWISE),
    **rows("Ceil", _function(stepping(np.ceil)), traits=_JUMPS | Trait.FOLDABLE),
    **rows("Floor", _function(stepping(np.floor)), traits=_JUMPS | Trait.FOLDABLE),
    **rows("Round", _function(stepping(np.rint)), traits=_JUMPS),
    **rows("Sign", _function(within(-1, 1)), traits=_JUMPS),
    **rows("Mod", traits=Trait.DISCONTINUOUS),
    **rows("Cast", _function(intervals.cast), traits=Trait.DISCONTINUOUS | Trait.FOLDABLE),
    **rows("CastLike", replace(OPAQUE, image=intervals.cast), traits=Trait.FOLDABLE),
    **rows("Equal Greater GreaterOrEqual Less LessOrEqual", traits=_COMPARISON | Trait.FOLDABLE),
    **rows("IsInf IsNaN Shape Size", traits=Trait.COMPARES),
    **rows("ArgMax ArgMin", traits=Trait.DECISION | Trait.COMPARES),
    **rows("Hardmax NonMaxSuppression NonZero TopK", traits=Trait.DECISION),
    **rows("And ConstantOfShape Not Or Range Xor", traits=Trait.FOLDABLE),
    **rows("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike", traits=Trait.RANDOM),
}
