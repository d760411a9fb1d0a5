"""Tiny classifiers, embedding models and encoder-decoders, and references for them."""

import json

import torch
import transformers
from graph_runs import load_rounded
from qmoe.export.graph.shrink import build_random_model
from tiny_models import VOCAB_SIZE, tiny_config, tiny_tokenizer

EXPERTS, CAPACITY = 4, 5
_SHARED = {"vocab_size": VOCAB_SIZE, "d_model": 96, "num_experts": EXPERTS, "router_bias": True}
_SHARED |= {"decoder_start_token_id": 2, "eos_token_id": 2}
_SWITCH = {"d_kv": 24, "num_heads": 4, "d_ff": 80, "num_layers": 2, "num_decoder_layers": 2}
_SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "expert_capacity": CAPACITY}
_SWITCH |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_NLLB = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "ffn_dim": 80, "attention_heads": 4, "sparse_step": 2}.items()
}
_SEQ2SEQ = {"switch_transformers": _SWITCH, "nllb-moe": _NLLB | {"max_position_embeddings": 16}}


def make_tiny_task_model(family, class_name, **fields):
    fields["architectures"] = [class_name]
    if family not in _SEQ2SEQ:
        return build_random_model(tiny_config(family, **fields))
    model = build_random_model(
        transformers.AutoConfig.for_model(family, **_SHARED | _SEQ2SEQ[family] | fields)
    )
    for name, weight in model.named_parameters():
        if name.endswith("Attention.q.weight"):  # Switch does not scale its scores; its training does
            weight.data /= _SWITCH["d_kv"] ** 0.5
    return model


def save(model, directory, pooling=None):
    """With `pooling`, such as `mean_tokens`, as sentence-transformers saves it."""
    model.save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    if pooling:
        modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        listed = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ]
        settings = {"word_embedding_dimension": model.config.hidden_size, "pooling_mode_mean_tokens": False}
        (directory / "1_Pooling").mkdir()
        (directory / "1_Pooling/config.json").write_text(
            json.dumps(settings | {f"pooling_mode_{pooling}": True})
        )
        (directory / "modules.json").write_text(json.dumps(listed))
    return directory


def reference(checkpoint, class_name, export):
    """Loaded by transformers, with the export's rounded weights."""
    model = getattr(transformers, class_name).from_pretrained(checkpoint, attn_implementation="eager")
    load_rounded(model.state_dict(), export)
    for module in model.modules():
        if type(module).__name__ == "NllbMoeExperts":
            module.forward = _every_expert(module)
    return model.eval()


def _every_expert(experts):
    """The weighted sum that the paper defines. transformers' own loop reaches only two of the experts."""

    def forward(tokens, _, weights):
        outputs = torch.stack([experts[f"expert_{number}"](tokens) for number in range(EXPERTS)], 1)
        return (weights[..., None] * outputs).sum(1) * (1 - experts.moe_token_dropout)

    return forward
