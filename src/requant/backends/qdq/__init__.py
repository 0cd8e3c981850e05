"""Standard ONNX for a consumer with no passes of its own: with Q/DQ pairs, or with plain arithmetic in their place."""

from requant.backends.record import Format, Record, deferred

QDQ = Format("qdq", "ort-cpu", takes_input_model=True, timed=True)
RECORD = Record(
    {"qdq": "requant.backends.backend:Backend"},
    (
        QDQ,
        Format(
            "primitives",
            "generic",
            deferred(f"{__name__}.primitives:emit"),
            options=(),
            fits_target=False,
            falls_back=False,
        ),
    ),
)
