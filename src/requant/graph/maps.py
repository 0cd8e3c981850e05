"""onnx-ir has no type for maps, as scikit-learn's classifiers give them. They travel as opaque types."""

import onnx

_DOMAIN = "requant.map"


def hide_maps(graph: onnx.GraphProto) -> None:
    for kind in (value.type for value in (*graph.input, *graph.output, *graph.value_info)):
        if _holds_map(kind):
            kind.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_DOMAIN, name=kind.SerializeToString().hex()))


def restore_maps(graph: onnx.GraphProto) -> None:
    for kind in (value.type for value in (*graph.input, *graph.output, *graph.value_info)):
        if kind.opaque_type.domain == _DOMAIN:
            kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _holds_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    return (
        _holds_map(getattr(kind, which).elem_type)
        if which in ("sequence_type", "optional_type")
        else which == "map_type"
    )
