"""Adapt a model that ONNX Runtime cannot run as it is. The input and its result are adapted alike."""
