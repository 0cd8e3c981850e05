"""Accuracy in the user's terms: labels, metrics, and scores with their standard errors."""
