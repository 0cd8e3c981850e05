"""The writer that TFLite and Circle share: a model whose tensors carry their grids, and the way to it."""
