"""Refuses weights that cannot fit on the device, and says how many layers' experts to keep in RAM."""

import itertools

import onnx_ir as ir
from rich.filesize import decimal

from ....custom_ops.errors import InputError
from ....custom_ops.graph.passes import get_ancestors

# The fraction of free memory that the hint leaves for activations and the cache.
_RESERVED_FRACTION = 0.1


def check_weights_fit(graph: ir.Graph, cpu_expert_layers: int, free_bytes: int) -> None:
    """The experts of the first `cpu_expert_layers` MoE layers do not count."""
    experts = [_count_bytes(_get_expert_weights(node)) for node in graph if node.op_type == "QMoE"]
    total_bytes = _count_bytes(set(filter(_is_for_device, graph.initializers.values())))
    # Bytes on the device, indexed by the number of layers whose experts stay on the CPU.
    required_bytes = [
        total_bytes - offloaded_bytes for offloaded_bytes in itertools.accumulate(experts, initial=0)
    ]
    current_bytes = required_bytes[min(cpu_expert_layers, len(experts))]
    if current_bytes <= free_bytes:
        return
    layers = next(
        (count for count, size in enumerate(required_bytes) if size <= (1 - _RESERVED_FRACTION) * free_bytes),
        None,
    )
    hint = "Use --provider qmoe." if layers is None else f"Add --experts-on cpu:{layers}."
    raise InputError(
        f"The weights take {decimal(current_bytes)} on the GPU, which has {decimal(free_bytes)} free. {hint}"
    )


def _is_for_device(weight: ir.Value) -> bool:
    """Embeddings are looked up on the host."""
    return any(node.op_type != "GatherBlockQuantized" for node in weight.consumers())


def _get_expert_weights(experts: ir.Node) -> set[ir.Value | None]:
    """The codes, scales and biases, which may pass through a cast or a factor on their way."""
    direct = [value for value in experts.inputs[2:] if value is not None]
    return {*direct, *(value for node in get_ancestors(direct) for value in node.inputs)}


def _count_bytes(values: set[ir.Value | None]) -> int:
    return sum(value.const_value.nbytes for value in values if value and value.const_value is not None)
