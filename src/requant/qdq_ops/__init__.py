"""QuantizeLinear and DequantizeLinear as checked operators."""

from requant.qdq_ops.arrays import dequantize, quantize

__all__ = ["dequantize", "quantize"]
