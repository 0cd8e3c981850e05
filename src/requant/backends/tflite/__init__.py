"""TFLite and Circle share one writer: a model whose tensors carry their grids, and the way to it."""

from requant.backends.backend import Backend


class TFLite(Backend):
    format, reads_qdq = "tflite", False


class Circle(TFLite):
    format = "circle"
