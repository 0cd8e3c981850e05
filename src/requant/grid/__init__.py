"""Grids, and the only quantize and dequantize arithmetic. NumPy only: nothing here knows of graphs."""

from requant.grid.fitting import Interval, grid_for_range, quantize_bias
from requant.grid.grid import Grid
from requant.grid.storage import INT8, INT16, INT32, STORAGES, UINT8, UINT16, Array, Storage, storage_of

__all__ = [
    "INT8",
    "INT16",
    "INT32",
    "STORAGES",
    "UINT8",
    "UINT16",
    "Array",
    "Grid",
    "Interval",
    "Storage",
    "grid_for_range",
    "quantize_bias",
    "storage_of",
]
