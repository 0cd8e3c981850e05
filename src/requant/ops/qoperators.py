"""The ops that take codes: where each has its operands, their scales and zero points, and its bias."""

import re
from typing import NamedTuple

from requant.graph.nodes import CONTRIB

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
CONVERSIONS = (*QUANTIZERS, "DequantizeLinear")
_LAYER = re.compile(r"Conv|Gemm|MatMul")
_ON_CODES = re.compile(r"^QLinear|Integer|^Q[A-Z]|^DynamicQuantize(?!Linear)|^NhwcMaxPool")


class Signature(NamedTuple):
    operands: tuple[tuple[int, int, int], ...]
    """For each, the input indices of its codes, its scale and its zero point."""
    output: int | None
    """The index of the output's scale, which its zero point follows."""
    bias: int | None = None
    domain: str = CONTRIB

    def places(self, count: int) -> tuple[tuple[int, int, int], ...]:
        """The operands of a node with `count` inputs."""
        return self.operands or tuple((at, at + 1, at + 2) for at in range(2, count, 3))

    def operand_at(self, index: int) -> tuple[int, int, int] | None:
        return next((places for places in self.operands if places[0] == index), None)


_ONE, _TWO = ((0, 1, 2),), ((0, 1, 2), (3, 4, 5))
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
SIGNATURES = {
    "QLinearConv": Signature(_TWO, 6, bias=8, domain=""),
    "QLinearMatMul": Signature(_TWO, 6, domain=""),
    "QGemm": Signature(_TWO, 7, bias=6),
    "MatMulIntegerToFloat": Signature(((0, 2, 4), (1, 3, 5)), None, bias=6),
    "QLinearAdd": Signature(_TWO, 6),
    "QLinearMul": Signature(_TWO, 6),
    "QLinearWhere": Signature(((1, 2, 3), (4, 5, 6)), 7),
    "QLinearConcat": Signature((), 0),  # any number of operands follow, each with its scale and zero point
    **{f"QLinear{op}": Signature(_ONE, 3) for op in (*_UNARY, "ReduceMean")},
}
WEIGHT_AT = {op: signature.operands[1][0] for op, signature in SIGNATURES.items() if _LAYER.search(op)}
QLINEAR_FORMS = ("Add", "Mul", "Concat", "Where", *_UNARY)
"""Besides layers, the ops that have a QLinear op which runtimes fuse them into."""


def is_layer(op: str) -> bool:
    """Whether an op is a Conv or a matrix product, in any spelling."""
    return _LAYER.search(op) is not None


def is_counted(op: str) -> bool:
    """Whether reports list an op among the layers, as they do a recurrent one."""
    return is_layer(op) or op.endswith(("LSTM", "GRU", "RNN"))


def multiplies_codes(op: str, accuracy_level: int = 0) -> bool:
    """MatMulNBits holds integer weights, but only at level 4 does it compute on integers."""
    return _ON_CODES.search(op) is not None or (op == "MatMulNBits" and accuracy_level == 4)
