"""How large and how small each tensor gets, and so what float16 would do to it."""

from requant.backends.float16.analysis.extents import Extent, Extents
from requant.backends.float16.analysis.overflow import overflow_findings

__all__ = ["Extent", "Extents", "overflow_findings"]
