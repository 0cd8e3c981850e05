"""Rewrites of a graph whose pairs are split: they put ops on the codes, and shape the rest for ONNX Runtime."""
