"""Qualcomm's Hexagon NPUs: their rounding, and the faults of their compiler."""
