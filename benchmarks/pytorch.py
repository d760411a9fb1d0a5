"""Time `optimize` against PyTorch on random weights at LLaDA-MoE's width, with the contenders taking turns.

python benchmarks/pytorch.py block | loop | model
"""

import argparse
import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from qmoe.custom_ops import create_session
from qmoe.custom_ops.torch import optimize
from qmoe.export import export_model
from support.generated_checkpoint import WEIGHT_DEVIATION, WIDTHS, write_checkpoint
from support.timing import interleave, seconds, session_options
from torch import nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP, Qwen3MoeSparseMoeBlock

Contenders = dict[str, Callable[[], object]]

LLADA_WIDTH = WIDTHS["llada-moe"]
LLADA_LAYERS = 16
DIFFUSION_BLOCK = 32  # the positions whose logits a step needs


class LoopingBlock(nn.Module):
    """A module for each expert and a Python loop over them, as in LLaDA-MoE's own code."""

    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        experts = (Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts))
        self.experts = nn.ModuleList(experts)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        tokens = hidden_states.flatten(0, 1)
        shares, expert_indices = self.gate(tokens).softmax(-1, dtype=torch.float32).topk(self.top_k)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slot_indices = torch.where(expert_indices == number)
            output.index_add_(
                0, rows, expert(tokens[rows]) * shares[rows, slot_indices, None].to(tokens.dtype)
            )
        return output.view_as(hidden_states)


def make_block_contenders(arguments: argparse.Namespace) -> Iterator[Contenders]:
    """transformers' block in each setting and type. batched_mm would copy 26 GB of fp32 experts."""
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**LLADA_WIDTH))
    for parameter in block.parameters():
        parameter.normal_(std=WEIGHT_DEVIATION)
    tokens = torch.randn(1, arguments.tokens, LLADA_WIDTH["hidden_size"])

    def run(typed: Qwen3MoeSparseMoeBlock, setting: str) -> None:
        typed.experts.config._experts_implementation = setting
        typed(tokens.to(typed.gate.weight.dtype))

    contenders = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        typed = copy_with_shared_weights(block) if dtype == torch.float32 else copy.deepcopy(block).to(dtype)
        contenders |= {f"{name}, {dtype}": partial(run, typed, name) for name in ("eager", "grouped_mm")}
    yield contenders | {"optimize(bits=4)": partial(optimize(block, bits=4), tokens)}


def make_loop_contenders(arguments: argparse.Namespace) -> Iterator[Contenders]:
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    loop = LoopingBlock(Qwen3MoeConfig(**LLADA_WIDTH)).to(arguments.device, dtype)
    tokens = torch.randn(1, arguments.tokens, LLADA_WIDTH["hidden_size"]).to(arguments.device, dtype)
    fused = optimize(copy_with_shared_weights(loop))
    print(f"relative difference: {(fused(tokens) - loop(tokens)).norm() / loop(tokens).norm():.1e}")
    yield {"loop": partial(loop, tokens), "optimize()": partial(fused, tokens)}


def make_model_contenders(arguments: argparse.Namespace) -> Iterator[Contenders]:
    """A whole fp32 model, then one diffusion step. The vocabulary shrinks in step with the depth."""
    vocab_size = LLADA_WIDTH["vocab_size"] * arguments.layers // LLADA_LAYERS
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint("llada-moe", arguments.layers, Path(directory), vocab_size=vocab_size)
        model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        exported = export_model(directory, Path(directory, "export")).folder
        session = create_session(exported / "model.onnx", session_options(torch.get_num_threads()))
    ids = torch.randint(vocab_size, (1, arguments.tokens))
    quantized = optimize(copy_with_shared_weights(model), bits=8)
    yield {"transformers": partial(model, ids), "optimize(bits=8)": partial(quantized, ids)}

    block = torch.arange(arguments.tokens)[-DIFFUSION_BLOCK:]
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "logits_positions": block}
    yield {
        "transformers, one step": partial(model, ids, use_cache=False, logits_to_keep=block),
        "default export, one step": partial(
            session.run, None, {name: x.numpy() for name, x in feeds.items()}
        ),
    }


def report(contenders: Contenders, rounds: int, device: str) -> None:
    """The last contender is qmoe's, and each ratio is another's time over its time."""

    def finish(run: Callable[[], object]) -> None:
        run()
        if device != "cpu":
            torch.accelerator.synchronize()

    timers = {name: partial(seconds, partial(finish, run)) for name, run in contenders.items()}
    interleave(timers, rounds=1)  # warms up
    times = interleave(timers, rounds)
    for name, durations in times.items():
        print(f"{name:32}{durations * 1000:9.1f} ms{durations / list(times.values())[-1]:8.2f}x")


def copy_with_shared_weights(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})


@torch.no_grad()
def main() -> None:
    cases = {"block": make_block_contenders, "loop": make_loop_contenders, "model": make_model_contenders}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2, help="of the whole model; LLaDA-MoE has 16")
    parser.add_argument("--device", default="cpu", help="for the loop")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for contenders in cases[arguments.case](arguments):
        report(contenders, arguments.rounds, arguments.device)


if __name__ == "__main__":
    main()
