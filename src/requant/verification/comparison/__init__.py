"""Compare models that requant need not have written."""
