"""Splits a MatMulNBits whose N is not a multiple of the tile, which CUDA would dequantize at every step."""

import onnx_ir as ir

from .....custom_ops.graph.builder import GraphBuilder
from .....custom_ops.graph.domains import ORT_DOMAIN
from ....model_format.providers import GPU_SIZE_MULTIPLE
from .editing import get_input, replace

# Dequantizing a matrix with fewer rows costs less than the launches that avoid it.
MIN_ROW_COUNT = 4 * GPU_SIZE_MULTIPLE
_CODES, _ZERO_POINTS, _GROUP_INDEX = 1, 3, 4


def split_unaligned_matmuls(graph: ir.Graph) -> None:
    """One node for the full tiles, and another for the remaining rows."""
    builder = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == "MatMulNBits"]:
        rows, codes = node.attributes["N"].as_int(), node.inputs[_CODES]
        aligned_rows = rows - rows % GPU_SIZE_MULTIPLE
        is_plain = get_input(node, _ZERO_POINTS) is None and get_input(node, _GROUP_INDEX) is None
        is_external = codes is not None and isinstance(codes.const_value, ir.ExternalTensor)
        if is_external and is_plain and MIN_ROW_COUNT <= aligned_rows < rows:
            parts = [
                _build_partial_matmul(builder, graph, node, part)
                for part in (range(aligned_rows), range(aligned_rows, rows))
            ]
            replace(node.outputs[0], builder.op("Concat", *parts, axis=-1))


def _build_partial_matmul(builder: GraphBuilder, graph: ir.Graph, node: ir.Node, rows: range) -> ir.Value:
    x, codes, *per_row = node.inputs
    assert codes is not None and isinstance(codes.const_value, ir.ExternalTensor)
    stored, row_count = codes.const_value, node.attributes["N"].as_int()
    name, row_bytes = f"{codes.name}.from_{rows.start}", stored.nbytes // row_count
    if name not in graph.initializers:
        offset, length = (stored.offset or 0) + rows.start * row_bytes, len(rows) * row_bytes
        shape = ir.Shape([len(rows), *stored.shape[1:]])
        part = ir.ExternalTensor(stored.location, offset, length, stored.dtype, shape=shape, name=name)
        graph.register_initializer(ir.val(name, const_value=part))

    def slice_rows(value: ir.Value) -> ir.Value:
        """The scales or the bias. ONNX Runtime does this once, as it loads."""
        by_row = builder.op("Slice", builder.op("Reshape", value, [row_count, -1]), [rows.start], [rows.stop])
        return by_row if value is per_row[0] else builder.op("Reshape", by_row, [-1])

    attributes = {name: attribute.value for name, attribute in node.attributes.items()} | {"N": len(rows)}
    others = [None if value is None else slice_rows(value) for value in per_row]
    return builder.op(f"{ORT_DOMAIN}::MatMulNBits", x, graph.initializers[name], *others, **attributes)
