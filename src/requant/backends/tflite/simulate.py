"""What an integer model means, as one that needs no integer kernels: each operator in float between its grids."""

from collections.abc import Sequence
from dataclasses import replace

from requant.backends.tflite.builder import Builder
from requant.backends.tflite.dialect import TFLITE
from requant.backends.tflite.model import FLOAT, Model, Operator, Tensor
from requant.backends.tflite.runtimes import litert
from requant.backends.tflite.serialize import serialize
from requant.grid import INT8, Array

SIMULATED = "the file was read back, and its operators were run in float between Q/DQ pairs, in LiteRT"
_UNCHANGED = ("CAST", "SHAPE", "DEQUANTIZE", "GATHER", "TOPK_V2")
"""These read the stored numbers, or only pick among them."""


def run_simulated(model: Model, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    return litert.run(serialize(simulated(model), TFLITE), feeds)


def simulated(model: Model) -> Model:
    builder = Builder(TFLITE)
    operators = builder.model.operators
    for operator in model.operators:
        if operator.kind in _UNCHANGED:
            operators.append(replace(operator, inputs=[x and _in_bytes(x) for x in operator.inputs]))
            continue
        inputs = [None if x is None else builder.on_grid(x, None) for x in operator.inputs]
        results = [y if y.grid is None else Tensor(y.name, FLOAT, y.shape) for y in operator.outputs]
        real = replace(operator, inputs=inputs, outputs=results, options=dict(operator.options))
        real.options.pop("quantizedBiasType", None)
        if operator.kind == "QUANTIZE":
            results = real.sources
        elif operator.kind == "RMS_NORM":
            x, gain = real.sources
            results = [_rms_norm(builder, x, gain, [len(x.shape) - 1], operator.options["epsilon"])]
        elif operator.kind == "INSTANCE_NORM":
            x, gain, shift = real.sources
            x = builder.binary("SUB", x, builder.reduce("MEAN", x, (1, 2)))
            results = [builder.binary("ADD", _rms_norm(builder, x, gain, (1, 2), operator.options["epsilon"]), shift)]
        else:
            operators.append(real)
        for result, output in zip(results, operator.outputs, strict=True):
            if output.grid is not None:
                operators.append(Operator("QUANTIZE", [result], [output]))
    return replace(model, operators=operators)


def _in_bytes(x: Tensor) -> Tensor:
    """LiteRT has few kernels for 4-bit constants."""
    if x.grid is None or x.data is None or x.grid.storage.bits > 4:
        return x
    codes = x.grid.centered(x.data).astype(INT8.dtype)
    return Tensor(x.name, codes.dtype, x.shape, x.grid.but(storage=INT8, zero_point=0), codes)


def _rms_norm(builder: Builder, x: Tensor, gain: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    mean = builder.reduce("MEAN", builder.binary("MUL", x, x), axes)
    normal = builder.binary("DIV", x, builder.unary("SQRT", builder.binary("ADD", mean, epsilon)))
    return builder.binary("MUL", normal, gain)
