"""An integer program: typed operators on tensors that carry their grids. Back ends that write no ONNX start from it."""
