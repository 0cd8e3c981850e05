"""The entries of a lookup table for a chain of elementwise nodes."""

import numpy as np
import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.graph.constants import values_of
from requant.graph.nodes import CONTRIB
from requant.graph.opset import opset_of
from requant.grid import Array
from requant.kernels.table import Table
from requant.support.errors import RunError


def tabulate(model: ir.Model, table: Table, values: Array) -> Array | None:
    """What the reference makes of `values` in the place of the table's source, if it can run the nodes."""
    chain, start = table.nodes, table.source
    if not chain:
        return values
    copies = {start: ir.Value(name="x", type=start.type, shape=ir.Shape(values.shape))}
    constants, nodes = [], []
    for node in chain:
        for value in node.inputs:
            if value is not None and value not in copies:
                tensor = ir.Tensor(np.asarray(values_of(value)).reshape(()))
                copies[value] = ir.Value(name=f"c{len(copies)}", const_value=tensor)
                constants.append(copies[value])
        copies[node.outputs[0]] = result = ir.Value(name=f"v{len(copies)}", type=start.type)
        inputs = [None if value is None else copies[value] for value in node.inputs]
        nodes.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=[result]))
    imports = {"": opset_of(model), CONTRIB: 1}
    graph = ir.Graph(
        [copies[start]], [result], nodes=nodes, initializers=constants, opset_imports=imports, name="table"
    )
    try:
        return load_reference(ir.Model(graph, ir_version=model.ir_version))({"x": values})[0]
    except RunError:
        return None
