"""Write vendors' quantizers as their makers define them, in plain arithmetic.

ONNX Runtime cannot run these ops, so the definition is the reference. Its rounding is then read like any other.
"""

import onnx_ir as ir

from requant.frontend.normalize import OLDEST_OPSET
from requant.frontend.vendors.arithmetic import Definition
from requant.frontend.vendors.mct import MCT
from requant.frontend.vendors.qonnx import QONNX
from requant.frontend.vendors.quark import QUARK
from requant.frontend.vendors.tensorrt import TENSORRT, TENSORRT_OPSET
from requant.graph.edit import Edit
from requant.graph.nodes import name_of, nodes_of
from requant.graph.opset import upgrade
from requant.support.errors import InputError

VENDORS = {
    **dict.fromkeys(("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"), "QONNX"),
    "qonnx.custom_op.channels_last": "QONNX",
    "mct_quantizers": "Sony MCT",
    **dict.fromkeys(("com.amd.quark", "com.vai.quantize"), "AMD Quark"),
}
"""By domain. No runtime of requant's targets has these."""
_MAKERS = {**VENDORS, "trt": "TensorRT"}
_DEFINITIONS = {"QONNX": QONNX, "Sony MCT": MCT, "AMD Quark": QUARK, "TensorRT": TENSORRT}


def define_vendor_ops(model: ir.Model) -> None:
    """An op with no definition here stays, as any custom op does."""
    if _MAKERS.keys().isdisjoint(model.opset_imports) or not (found := list(filter(_definition, nodes_of(model)))):
        return
    model.opset_imports.setdefault("", OLDEST_OPSET)
    upgrade(model, TENSORRT_OPSET if any(node.domain == "trt" for node in found) else OLDEST_OPSET)
    model.ir_version = max(model.ir_version, 4)
    edit, vendors = Edit(model), set()
    for node in nodes_of(model):
        if (define := _definition(node)) is None:
            continue
        try:
            result = define(edit.at(node, hint=name_of(node.outputs[0])), node)
        except (AssertionError, IndexError, KeyError, TypeError, ValueError) as error:
            message = f"the {node.op_type} `{node.name}` lacks an input or attribute, or has one that it cannot take"
            raise InputError(message, "export the model again") from error
        if result is not None:
            vendors.add(_MAKERS[node.domain])
            result.type, result.shape = node.outputs[0].type or result.type, node.outputs[0].shape
            edit.rebuild(node, result)
    model.meta["vendors"] = frozenset(vendors)
    for domain in _MAKERS.keys() - {node.domain for node in nodes_of(model)}:
        model.opset_imports.pop(domain, None)


def vendors_of(model: ir.Model) -> list[str]:
    """Whose quantizers a loaded model has, or had in its file."""
    left = (VENDORS[node.domain] for node in nodes_of(model) if node.domain in VENDORS)
    return sorted({*model.meta.get("vendors", ()), *left})


def _definition(node: ir.Node) -> Definition | None:
    return _DEFINITIONS[_MAKERS[node.domain]].get(node.op_type) if node.domain in _MAKERS else None
