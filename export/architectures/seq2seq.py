"""Switch Transformers and NLLB-MoE: their self-check configs, and a correction to transformers' NLLB-MoE."""

from typing import Any

from torch import Tensor

# For the self-check: a dense and a sparse layer on each side, and a capacity that a short row reaches.
_SMALL = {"d_model": 64, "vocab_size": 256, "num_experts": 4, "router_dtype": "float32", "expert_capacity": 3}
_SMALL |= {"encoder_sparse_step": 2, "decoder_sparse_step": 2}
SMALL_SWITCH = _SMALL | {"d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
SMALL_NLLB = _SMALL | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "ffn_dim": 64, "attention_heads": 4}.items()
}

NLLB_NOTE = (
    "transformers 5.27 sends every token of an NLLB-MoE model to experts 0 and 1. The export uses those "
    "that the router chooses, as transformers 4 did, and is checked against the model with that corrected."
)


def repair_nllb(model: Any) -> None:
    """Its loop over the experts expects their numbers and weights, and is given a mask and a full row."""

    def replace_routing_weights(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        weights, indices = arguments[2].topk(2)
        return arguments[0], indices, weights

    for module in model.modules():
        if type(module).__name__ == "NllbMoeExperts":
            module.register_forward_pre_hook(replace_routing_weights)
