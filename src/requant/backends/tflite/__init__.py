"""TFLite and Circle files, for LiteRT, TFLite Micro, Ethos-U NPUs and Samsung's ONE. They share one writer."""

from requant.backends.record import COMMON_OPTIONS, Engine, Format, Record, deferred

_OPTIONS = ("integer_io", "channels_last_io", *COMMON_OPTIONS)
_TFLITE = Format("tflite", "tflite", deferred(f"{__name__}.writer:emit"), (".tflite",), _OPTIONS, checks_limits=True)
_CIRCLE = Format("circle", "circle", deferred(f"{__name__}.circle:emit"), (".circle",), _OPTIONS, checks_limits=True)
_BACKENDS = {"tflite": "TFLite", "circle": "Circle", "tflite-micro": "TFLiteMicro", "ethos-u": "EthosU"}
_RUNTIMES = f"{__name__}.runtimes"

RECORD = Record(
    {name: f"{__name__}.backend:{kind}" for name, kind in _BACKENDS.items()},
    (_TFLITE, _CIRCLE),
    (
        Engine(
            "litert",
            "ai_edge_litert",
            "tflite",
            None,
            deferred(f"{_RUNTIMES}.litert:load"),
            _TFLITE,
            "tflite",
            ((4, b"TFL3"),),
        ),
        Engine(
            "onert", "onert", "onert", None, deferred(f"{_RUNTIMES}.onert:load"), _CIRCLE, "circle", usually_slow=True
        ),
    ),
)
