"""TVM's Relax."""

from requant.backends.record import Engine, Format, Record, deferred

_FORMAT = Format("relax", "tvm", deferred(f"{__name__}.writer:emit"), (".json",))
_RUNTIME = f"{__name__}.runtime"
RECORD = Record(
    formats=(_FORMAT,),
    engines=(
        Engine(
            "tvm",
            "tvm",
            "relax",
            deferred(f"{_RUNTIME}:runtime"),
            deferred(f"{_RUNTIME}:load_file"),
            _FORMAT,
            "tvm",
            usually_slow=True,
        ),
    ),
)
