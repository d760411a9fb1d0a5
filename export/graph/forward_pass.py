"""From a config to a graph of placeholders, with no weights loaded."""

import copy
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ...custom_ops.graph.builder import GraphBuilder
from ...custom_ops.torch.internals import (
    TRANSFORMERS_DYNAMIC_MODULE_NAME,
    create_model_from_config,
    get_tensor_dict,
    mark_initialized,
)
from ..architectures.model_classes import get_model_task, select_model_class
from .forwards import FORWARD_OVERRIDES
from .hooks import install_hooks
from .rewrite import rewrite
from .step import GraphInputs
from .tracing import TOKEN_COUNT, TracedTensor, Tracer, make_parameter
from .values import BATCH, FLOAT, get_features


def instantiate_model(config: PreTrainedConfig, factory: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """A float32 model. Remote code runs only for a config that is remote code, which the user has allowed."""
    if factory is AutoModelForCausalLM and (
        selected_class := select_model_class(config, get_model_task(config))
    ):
        return create_model_from_config(selected_class, config, dtype=torch.float32, **options).eval()
    is_remote = type(config).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)
    return factory.from_config(config, dtype=torch.float32, trust_remote_code=is_remote, **options).eval()


def build_meta_model(config: PreTrainedConfig) -> Any:
    """The model on the meta device, but for the buffers that no checkpoint holds, which have values."""
    with torch.device("meta"):
        model = instantiate_model(copy.deepcopy(config))
    saved_names = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if name not in saved_names:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            get_tensor_dict(module, leaf)[leaf] = torch.zeros_like(buffer, device="cpu")
            mark_initialized(module, False)
    model.initialize_weights()
    return model


def trace_model(config: PreTrainedConfig) -> ir.Graph:
    """Trace the model's own forward pass and rewrite it. Raises `UnsupportedError` where that cannot work."""
    model, builder = build_meta_model(config), GraphBuilder()
    graph_inputs = GraphInputs(builder, model.get_input_embeddings().weight.shape[0])
    return record_graph(
        model, builder, graph_inputs, lambda: run_decoder(model, graph_inputs).logits, "logits", "positions"
    )


def record_graph(
    model: Any,
    builder: GraphBuilder,
    graph_inputs: GraphInputs,
    forward: Callable[[], torch.Tensor],
    name: str,
    token_axis: str,
) -> ir.Graph:
    """Trace and rewrite `forward`, which calls `model`. Its result becomes the first output, `name`."""

    def run_forward() -> torch.Tensor:
        _replace_parameters(model)
        return forward()

    with install_hooks(model, FORWARD_OVERRIDES.get(model.config.model_type, {})):
        result = Tracer(builder, graph_inputs).record(run_forward)
    graph = builder.graph
    graph.outputs.insert(0, result)
    rewrite(graph, graph_inputs)
    result = graph.outputs[0]
    result.name, result.dtype, result.shape = (
        name,
        FLOAT,
        ir.Shape([BATCH, token_axis, *get_features(result)]),
    )
    return graph


def run_decoder(model: Any, graph_inputs: GraphInputs) -> Any:
    ids, positions = wrap_token_integers(graph_inputs.input_ids), wrap_token_integers(graph_inputs.positions)
    return model(input_ids=ids, position_ids=positions, use_cache=False, return_dict=True)


def wrap_token_integers(integers: ir.Value) -> TracedTensor:
    return TracedTensor(integers, (1, TOKEN_COUNT), torch.int64)


def _replace_parameters(model: torch.nn.Module) -> None:
    """Tied parameters become one traced tensor, under the first of their names."""
    traced: dict[int, TracedTensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in traced:
            traced[id(tensor)] = make_parameter(name, tensor)
        path, _, leaf = name.rpartition(".")
        get_tensor_dict(model.get_submodule(path), leaf)[leaf] = traced[id(tensor)]
