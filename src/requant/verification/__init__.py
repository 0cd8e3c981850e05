"""Compare two models, region by region and end to end."""
