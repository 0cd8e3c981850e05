"""The keys or the values of a GroupQueryAttention, whose cache may hold int8 codes."""

from dataclasses import dataclass

import onnx_ir as ir

from requant.frontend.dialects.reader import Unreadable, known
from requant.graph.builder import Builder
from requant.graph.nodes import attribute, operand, optional_operand
from requant.grid import INT8


@dataclass(frozen=True)
class CacheCodes:
    at: Builder
    scale: ir.Value | None
    """None for a cache of floats, which all methods leave as it is."""

    @staticmethod
    def of(at: Builder, node: ir.Node, side: int, size: int) -> "CacheCodes":
        """Side 0 is the keys. `size` is that of a head."""
        if (kind := attribute(node, f"{'kv'[side]}_quant_type", "NONE")) == "NONE":
            return CacheCodes(at, None)
        past = optional_operand(node, 3 + side)
        if attribute(node, "kv_cache_bit_width") != INT8.bits or past is None or past.dtype != ir.DataType.INT8:
            raise Unreadable("its cache is quantized, and is not int8")
        scale = at.cast(known(optional_operand(node, 12 + side), "its cache has no scale"), operand(node).dtype)
        return CacheCodes(at, at.Reshape(scale, [-1, 1, size] if kind == "PER_CHANNEL" else [1]))

    def real(self, codes: ir.Value) -> ir.Value:
        return codes if self.scale is None else self.at.Mul(self.at.cast(codes, self.scale.dtype), self.scale)

    def stored(self, real: ir.Value) -> ir.Value:
        if self.scale is None:
            return real
        steps = self.at.Clip(self.at.Round(self.at.Div(real, self.scale)), INT8.lowest, INT8.highest)
        return self.at.cast(steps, ir.DataType.INT8)
