"""An ONNX step with its matrices in 8 bits.

Each output of a matrix has its own scale, which for a table is each word: a tied one then serves both
ends. Activations are scaled row by row as they come, so a score does not depend on its batch. ONNX
Runtime's own quantiser does neither. Weights are signed, which VNNI needs, and keep to 7 bits, as larger
ones can overflow on AVX2.
"""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

ZERO, LARGEST, LARGEST_WEIGHT = 128, 127, 63
MIN_VALUES = 1024
"""A smaller matrix stays in float32."""
CONSTANTS: dict[str, Any] = {
    "int8_zero": np.array(ZERO, np.uint8),
    "int8_one": np.array(1, np.float32),
    "int8_largest": np.array(LARGEST, np.float32),
    "int8_tiny": np.array(1e-30, np.float32),
    "int8_last": np.array([-1], np.int64),
}
# ONNX Runtime makes one integer product of the last three steps before the Mul.
PRODUCT = """
product (x, matrix, scales, zeros) => (y) {
    sizes = Abs(x)
    peak = ReduceMax<axes = [-1]>(sizes)
    positive = Max(peak, int8_tiny)
    unit = Div(positive, int8_largest)
    scaled = Div(x, unit)
    bytes = QuantizeLinear(scaled, int8_one, int8_zero)
    left = DequantizeLinear(bytes, int8_one, int8_zero)
    right = DequantizeLinear<axis = 1>(matrix, scales, zeros)
    sums = MatMul(left, right)
    y = Mul(sums, unit)
}
"""
LOOKUP = """
lookup (ids, matrix, scales) => (y) {
    bytes = Gather(matrix, ids)
    floats = Cast<to = 1>(bytes)
    picked = Gather(scales, ids)
    column = Unsqueeze(picked, int8_last)
    y = Mul(floats, column)
}
"""


def _nodes(template: str, names: dict[str, str]) -> list[Any]:
    """The template's nodes. What `names` do not rename is made unique by the result's name."""
    nodes = list(onnx.parser.parse_function(template).node)
    for node in nodes:
        for values in (node.input, node.output):
            values[:] = [x if x in CONSTANTS else names.get(x, f"{names['y']}/{x}") for x in values]
    return nodes


def quantised(model: Any) -> Any:
    model = copy.deepcopy(model)
    graph = model.graph
    stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    large = {k for k, v in stored.items() if v.ndim == 2 and v.size >= MIN_VALUES}
    transposes = (node for node in graph.node if node.op_type == "Transpose")
    transposed = {x.output[0]: x.input[0] for x in transposes if x.input[0] in large}

    def packed(name: str, axis: int) -> dict[str, str]:
        """With a scale for each slice that a sum over `axis` reads."""
        scales = np.maximum(abs(stored[name]).max(axis, keepdims=True), 1e-30) / LARGEST_WEIGHT
        names = {kind: f"{name}/{kind}_{axis}" for kind in ("matrix", "scales", "zeros")}
        stored[names["matrix"]] = np.rint(stored[name] / scales).astype(np.int8)
        stored[names["zeros"]] = np.zeros(scales.size, np.int8)
        stored[names["scales"]] = scales.ravel().astype(np.float32)
        return names

    nodes = []
    for node in graph.node:
        first, second = [*node.input, "", ""][:2]
        result = {"y": node.output[0]}
        if node.op_type == "Gather" and first in large:
            nodes += _nodes(LOOKUP, packed(first, 1) | result | {"ids": second})
        elif node.op_type == "MatMul" and second in large:
            nodes += _nodes(PRODUCT, packed(second, 0) | result | {"x": first})
        elif node.op_type == "MatMul" and second in transposed:
            names = packed(transposed[second], 1)
            turned = f"{node.output[0]}/turned"
            nodes.append(onnx.helper.make_node("Transpose", [names["matrix"]], [turned]))
            nodes += _nodes(PRODUCT, names | result | {"x": first, "matrix": turned})
        else:
            nodes.append(node)

    needed = {each.name for each in graph.output}
    kept = []
    for node in reversed(nodes):
        if needed & set(node.output):
            needed.update(node.input)
            kept.append(node)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(kept))
    values = (stored | CONSTANTS).items()
    graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in values if k in needed)
    return model
