"""Write a plan's weights, and the graphs that reference them."""

from pathlib import Path

import onnx_ir as ir

from ...runtime.model_format.footprint import MemoryFootprint
from ...runtime.model_format.migrations import derive_spec
from ..checkpoint.parameters import Weights
from ..plan import Plan
from ..quantization.tasks import make_tasks
from ..quantization.weight_file import WEIGHT_FILE


def write_weights(plan: Plan, weights: Weights, path: Path) -> None:
    """Write a small model's weight file on this thread."""
    path.write_bytes(b"")
    for task in make_tasks(plan, weights.tensors, path):
        task.run()


def save_graph(model: ir.Model, plan: Plan, path: Path) -> None:
    """Save a graph whose planned initializers are external data in the weight file."""
    ir.save(_attach_external_data(model, plan), path)


def compute_footprint(model: ir.Model, plan: Plan, tokenizer_file_bytes: int = 0) -> MemoryFootprint:
    """What the graph will need of memory, once it is saved."""
    graph = ir.to_proto(_attach_external_data(model.clone(), plan)).SerializeToString()
    return MemoryFootprint(derive_spec(graph), tokenizer_file_bytes)


def _attach_external_data(model: ir.Model, plan: Plan) -> ir.Model:
    for name, value in model.graph.initializers.items():
        if extent := plan.extents.get(name):
            assert value.dtype is not None and value.shape is not None
            value.const_value = ir.ExternalTensor(
                WEIGHT_FILE, extent.offset, extent.length, value.dtype, shape=value.shape, name=name
            )
            if value.const_value.nbytes != extent.length:
                raise ValueError(
                    f"{name} is {value.dtype} {value.shape}, but planned as {extent.length} bytes"
                )
        elif value.const_value is None:
            raise ValueError(f"Nothing fills the initializer {name}")
    return model
