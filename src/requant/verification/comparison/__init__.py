"""Compare models that requant need not have written."""

from requant.verification.comparison.compare import verify

__all__ = ["verify"]
