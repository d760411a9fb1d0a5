"""Dense matrices and embeddings, as MatMulNBits and GatherBlockQuantized."""

from dataclasses import replace
from itertools import groupby

import onnx_ir as ir

from ....custom_ops.formats.quantized_matrix import get_stored_bits
from ....custom_ops.graph.domains import DOMAIN, ORT_DOMAIN
from ....custom_ops.schemas.experts import INT8_ACCURACY
from ....custom_ops.schemas.head_matmul import HEAD_MATMUL, multiply_by_head
from ...plan import Part, QuantizedEntry, get_layer_index
from ...quantization.config import BLOCK_SIZES, Precision
from ...quantization.roles import get_dense_role
from ..specs import Projection
from ..values import FLOAT, get_features, get_operands
from .context import FLOAT16, UINT8, Lowering, make_entry_name, round_up


def lower_linear(lowering: Lowering, node: ir.Node) -> ir.Value:
    spec: Projection = node.meta["spec"]
    x = get_operands(node)[0]
    if spec.stack:
        return _lower_per_head(lowering, spec, x)
    bias = lowering.add_float_initializer(spec.biases, (spec.rows, 1), [spec.rows]) if spec.biases else None
    if len(runs := _split_by_storage(lowering, spec)) == 1:
        return _emit_product(lowering, spec, x, bias)
    product = lowering.op("Concat", *(_emit_product(lowering, run, x, None) for run in runs), axis=-1)
    return product if bias is None else lowering.op("Add", product, bias)


def _split_by_storage(lowering: Lowering, spec: Projection) -> list[Projection]:
    """Consecutive runs of float and of quantized parameters, such as a float Q above quantized K and V."""
    if spec.is_float:
        return [spec]
    float_names = {part.name for part in spec.weights if _get_precision(lowering, part).is_float}
    return [Projection(tuple(run)) for _, run in groupby(spec.weights, lambda part: part.name in float_names)]


def _emit_product(lowering: Lowering, spec: Projection, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    if is_unquantized(lowering, spec):
        shape = (spec.rows, spec.columns)
        product = lowering.op(
            "MatMul", x, lowering.op("Transpose", lowering.add_float_initializer(spec.weights, shape, shape))
        )
        return product if bias is None else lowering.op("Add", product, bias)
    entry = _plan_dense_entry(lowering, spec)
    sizes = {"K": spec.columns, "N": spec.rows, "bits": entry.bits, "block_size": entry.block_size}
    product = lowering.op(
        f"{ORT_DOMAIN}::MatMulNBits",
        lowering.to_fp16(x),
        lowering.add_codes_initializer(entry, entry.rows, entry.columns // entry.block_size),
        _add_dense_scales(lowering, entry),
        *([] if bias is None else [None, None, lowering.to_fp16(bias)]),
        **sizes | ({} if lowering.target.for_gpu else {"accuracy_level": INT8_ACCURACY}),
    )
    return lowering.to_fp32(product)


def _lower_per_head(lowering: Lowering, spec: Projection, x: ir.Value) -> ir.Value:
    (heads,) = spec.stack
    shape = (heads, spec.rows, spec.columns)
    if is_unquantized(lowering, spec):
        weights = lowering.add_float_initializer(spec.weights, shape, shape)
        return multiply_by_head(lowering.builder, x, weights, shape)
    entry = _plan_dense_entry(lowering, spec, min_bits=8)
    rows, blocks = heads * entry.rows, entry.columns // entry.block_size
    return lowering.op(
        f"{DOMAIN}::{HEAD_MATMUL}",
        x,
        lowering.add_codes_initializer(entry, rows, blocks),
        lowering.add_initializer(entry.scales_name, FLOAT16, [rows, blocks]),
        **{"K": entry.columns, "N": rows, "bits": 8, "block_size": entry.block_size},
        **{"heads": heads, "accuracy_level": INT8_ACCURACY},
    )


def lower_embedding(lowering: Lowering, node: ir.Node) -> ir.Value:
    spec: Projection = node.meta["spec"]
    ids = get_operands(node)[0]
    if is_unquantized(lowering, spec):
        shape = (spec.rows, spec.columns)
        return lowering.op("Gather", lowering.add_float_initializer(spec.weights, shape, shape), ids)
    entry = _plan_dense_entry(lowering, spec)
    gather, blocks = f"{ORT_DOMAIN}::GatherBlockQuantized", entry.columns // entry.block_size
    sizes = {"bits": entry.bits, "block_size": entry.block_size, "gather_axis": 0}
    if lowering.target.for_gpu:  # one initializer serves a tied head too, so it is on the device once
        scales = lowering.op("Unsqueeze", _add_dense_scales(lowering, entry), [2])
        rows = lowering.op(
            gather,
            lowering.add_codes_initializer(entry, entry.rows, blocks),
            ids,
            scales,
            quantize_axis=2,
            **sizes,
        )
        rows = lowering.to_fp32(lowering.op("Reshape", rows, [0, 0, *get_features(ids), entry.columns]))
    else:  # a second one on the same bytes lets the head's be packed and then unmapped
        alias = f"{entry.name}.rows"
        lowering.planner.aliases[alias] = entry.name
        codes = lowering.add_initializer(alias, UINT8, [entry.rows, entry.row_bytes[entry.name]])
        rows = lowering.op(gather, codes, ids, _add_dense_scales(lowering, entry), quantize_axis=1, **sizes)
    return rows if entry.columns == spec.columns else lowering.op("Slice", rows, [0], [spec.columns], [-1])


def _get_precision(lowering: Lowering, part: Part) -> Precision:
    return lowering.planner.get_precision(get_dense_role(part), get_layer_index(part.name))


def is_unquantized(lowering: Lowering, spec: Projection) -> bool:
    would_pad_heads = bool(spec.stack) and spec.columns % min(BLOCK_SIZES) > 0
    return (
        spec.is_float
        or would_pad_heads
        or any(_get_precision(lowering, part).is_float for part in spec.weights)
    )


def _plan_dense_entry(lowering: Lowering, spec: Projection, min_bits: int = 4) -> QuantizedEntry:
    """The parts share one width of codes and one block size, and each uses the bits that its role has."""
    precisions = [_get_precision(lowering, part) for part in spec.weights]
    bits = get_stored_bits(max(min_bits, *(precision.bits for precision in precisions)))
    parts = tuple(
        replace(part, level_bits=precision.bits) if precision.bits < bits else part
        for part, precision in zip(spec.weights, precisions, strict=True)
    )
    # A smaller block that divides the rows costs less than padding, which is the last resort.
    max_block_size = min(precision.block_size for precision in precisions)
    dividing = [size for size in BLOCK_SIZES if size <= max_block_size and spec.columns % size == 0]
    block_size = max(dividing, default=min(BLOCK_SIZES))
    shape = (*spec.stack, spec.rows, round_up(spec.columns, block_size))
    return lowering.planner.add(QuantizedEntry(make_entry_name(parts), parts, shape, bits, block_size))


def _add_dense_scales(lowering: Lowering, entry: QuantizedEntry) -> ir.Value:
    scales = lowering.add_initializer(
        entry.scales_name, FLOAT16, [entry.rows, entry.columns // entry.block_size]
    )
    return scales if lowering.target.for_gpu else lowering.op("Cast", scales, to=FLOAT)
