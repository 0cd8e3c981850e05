"""Rewrites that bring a graph within the limits that a target states."""
