"""Other ways to write a region, which ONNX Runtime runs faster. The function stays the same."""
