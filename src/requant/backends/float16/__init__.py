"""Half precision, with power-of-two factors that keep every tensor in range."""

from requant.backends.record import Format, Record, deferred

_OPTIONS = ("float16_limit", "float16_headroom", "keep_float")
RECORD = Record(
    formats=(Format("float16", "generic", deferred(f"{__name__}.writer:emit"), options=_OPTIONS, fits_target=False),)
)
