"""Time exports of models that do not chat against PyTorch in float32, on random weights, taking turns.

python benchmarks/encoders.py switch | embedding | module [--layers 2] [--threads N] [--keep DIR]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from qmoe.custom_ops import create_session
from qmoe.export import export_model, export_module
from qmoe.export.verification.encoders import create_empty_states
from support.timing import interleave, seconds, session_options
from torch import nn

Contenders = dict[str, Callable[[], object]]
Cases = Iterator[tuple[str, Contenders]]

HIDDEN, INNER, HEADS, VOCABULARY = 768, 3072, 12, 32128
DECODED_TOKENS = 16
RUNS_PER_ROUND = 5


def make_switch_cases(layers: int, ids: torch.Tensor, directory: Path) -> Cases:
    """Switch-base-32: every other layer has 32 experts, of which a token takes one."""
    sizes = {
        "d_model": HIDDEN,
        "d_ff": INNER,
        "num_experts": 32,
        "num_layers": layers,
        "num_decoder_layers": layers,
    }
    sparse = {"num_sparse_encoder_layers": layers // 2, "num_sparse_decoder_layers": layers // 2}
    config = transformers.SwitchTransformersConfig(**sizes, **sparse)
    model = _exported(transformers.SwitchTransformersForConditionalGeneration, config, directory)
    encoders, decoders = (
        _sessions(directory / "export" / name) for name in ("encoder_model.onnx", "decoder_model_merged.onnx")
    )
    yield "encoder", {"PyTorch": partial(model.get_encoder(), ids)} | _runs(encoders, _feeds(ids))

    def run_pytorch(chunks: list[torch.Tensor]) -> None:
        encoded, cache = model.get_encoder()(ids), None
        for chunk in chunks:
            cache = model(encoder_outputs=encoded, decoder_input_ids=chunk, cache=cache, use_cache=True).cache

    def run_export(name: str, chunks: list[torch.Tensor]) -> None:
        (hidden,), states = encoders[name].run(None, _feeds(ids)), create_empty_states(decoders[name], 1)
        source = {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones_like(ids)}
        for chunk in chunks:
            _, *presents = decoders[name].run(None, {"input_ids": chunk.numpy()} | source | states)
            states = dict(zip(states, presents, strict=True))

    steps = list(ids[:, :DECODED_TOKENS].split(1, 1))
    for case, chunks in {
        "encoder and decoder": [ids],
        f"encoder and {len(steps)} decoder steps": steps,
    }.items():
        exports: Contenders = {name: partial(run_export, name, chunks) for name in encoders}
        yield case, {"PyTorch": partial(run_pytorch, chunks)} | exports


def make_embedding_cases(layers: int, ids: torch.Tensor, directory: Path) -> Cases:
    """Mixtral's layers at BERT-base's width, bidirectional, with two of 8 experts for each token."""
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
    }
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=HEADS, num_key_value_heads=HEADS, is_causal=False
    )
    model = _exported(transformers.MixtralModel, config, directory)

    def run_pytorch(experts: str) -> None:
        model.set_experts_implementation(experts)
        model(ids, use_cache=False)

    pytorch: Contenders = {f"PyTorch {name}": partial(run_pytorch, name) for name in ("eager", "grouped_mm")}
    yield "embedding", pytorch | _runs(_sessions(directory / "export/model.onnx"), _feeds(ids))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, 8, bias=False)
        self.experts = nn.ModuleList(_feed_forward() for _ in range(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, 1)
        weights, expert_indices = self.router(rows).softmax(-1).topk(2)
        total = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, slot_indices = torch.where(expert_indices == number)
            total.index_add_(0, tokens, expert(rows[tokens]) * weights[tokens, slot_indices, None])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, is_sparse: bool) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(2))
        self.mlp = Mixture() if is_sparse else _feed_forward()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.out(attended))
        return self.norms[1](x + self.mlp(x))


def module(layers: int, ids: torch.Tensor, directory: Path) -> Cases:
    """Through `export_module`: a BERT with 8 GELU experts in every other layer, like nomic-embed-text-v2."""
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, HIDDEN), *(Layer(n % 2 == 1) for n in range(layers))
    ).eval()
    if not (path := directory / "model.onnx").exists():
        export_module(
            model, (ids.repeat(2, 1),), directory, dense_bits=6, dynamic_shapes=[{0: "batch", 1: "tokens"}]
        )
    yield "module", {"PyTorch": partial(model, ids)} | _runs(_sessions(path), {"input": ids.numpy()})


def _feed_forward() -> nn.Module:
    return nn.Sequential(nn.Linear(HIDDEN, INNER), nn.GELU(), nn.Linear(INNER, HIDDEN))


def _exported(kind: Any, config: transformers.PreTrainedConfig, directory: Path) -> Any:
    """The model, with its own copy of the weights. The export has the default options."""
    if not (directory / "export").exists():
        kind(config).save_pretrained(directory / "source")
        export_model(directory / "source", directory / "export")
    model = kind.from_pretrained(directory / "source")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def _sessions(path: Path) -> dict[str, onnxruntime.InferenceSession]:
    qmoe_options, ort_options = (session_options(torch.get_num_threads()) for _ in range(2))
    return {
        "qmoe": create_session(path, qmoe_options),
        "stock": onnxruntime.InferenceSession(path, ort_options),
    }


def _feeds(ids: torch.Tensor) -> dict[str, np.ndarray]:
    return {"input_ids": ids.numpy(), "attention_mask": np.ones_like(ids)}


def _runs(sessions: dict[str, onnxruntime.InferenceSession], feeds: dict[str, np.ndarray]) -> Contenders:
    return {name: partial(session.run, None, feeds) for name, session in sessions.items()}


def _turn(run: Callable[[], object]) -> float:
    """The first runs of a turn are slow, while the last contender's threads spin and its own wake up."""
    return median(seconds(run) for _ in range(RUNS_PER_ROUND))


@torch.no_grad()
def main() -> None:
    models = {"switch": make_switch_cases, "embedding": make_embedding_cases, "module": module}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the model for the next run")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    ids = torch.randint(3, VOCABULARY, (1, arguments.tokens))
    with tempfile.TemporaryDirectory() as scratch:
        for case, contenders in models[arguments.model](
            arguments.layers, ids, arguments.keep or Path(scratch)
        ):
            timers = {name: partial(_turn, run) for name, run in contenders.items()}
            times = interleave(timers, arguments.rounds)
            baseline = min(time for name, time in times.items() if name.startswith("PyTorch"))
            print(
                f"{case}: "
                + ", ".join(f"{n} {t * 1e3:.1f} ms ({baseline / t:.2f}x)" for n, t in times.items())
            )


if __name__ == "__main__":
    main()
