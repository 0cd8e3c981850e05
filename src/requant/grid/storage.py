"""The integer types that hold codes."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Storage:
    name: str
    dtype: np.dtype[Any]
    bits: int
    lowest: int
    highest: int

    @property
    def signed(self) -> bool:
        return self.lowest < 0

    def __str__(self) -> str:
        return self.name


def _storage(scalar: Any) -> Storage:
    info = ml_dtypes.iinfo(scalar)  # type: ignore[no-untyped-call]
    return Storage(np.dtype(scalar).name, np.dtype(scalar), info.bits, int(info.min), int(info.max))


_SCALARS = (ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, np.int16, np.uint16)
STORAGES = {storage.name: storage for storage in map(_storage, (*_SCALARS, np.int32))}
INT8, UINT8, INT16, UINT16, INT32 = (STORAGES[name] for name in ("int8", "uint8", "int16", "uint16", "int32"))
_BY_DTYPE = {storage.dtype: storage for storage in STORAGES.values()}


def storage_of(dtype: DTypeLike) -> Storage | None:
    return _BY_DTYPE.get(np.dtype(dtype))
