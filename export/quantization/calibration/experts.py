"""Calibrates the experts layer by layer, so that each layer's inputs include earlier layers' errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ....custom_ops.formats.quantize import pack_levels
from ...checkpoint.parameters import Weights
from ...plan import Plan, QuantizedEntry
from ...verification.layerwise import Routing, StreamedExperts
from ..assembly import assemble_matrix, map_rows_to_parts, to_slice
from ..weight_file import EntryStorage
from .gptq import round_with_feedback
from .hessians import DOWN_DAMPING, MIN_TOKENS, UP_DAMPING, Damping, estimate_hessian
from .preconditions import check_finite

# Weights per batch of experts: small enough for a CPU's cache, and large enough to amortize GPU launches.
CPU_BATCH_WEIGHTS = 1 << 22
GPU_BATCH_WEIGHTS = 1 << 27
_MAX_LISTED_EXPERTS = 8


class ExpertCalibrator:
    def __init__(self, plan: Plan, path: Path) -> None:
        entries = (entry for entry in plan.entries if isinstance(entry, QuantizedEntry))
        self._projections = {
            entry.parts[0].name: _Projection(EntryStorage.find(entry, plan, path), entry) for entry in entries
        }
        self.fallbacks: list[tuple[int, int]] = []  # (layer, expert)

    def run_experts(self, experts: StreamedExperts, weights: Weights, routing: Routing) -> Tensor:
        check_finite(routing.inputs, f"layer {experts.layer}")
        up, down = self._projections[experts.up_name], self._projections[experts.down_name]
        counts = routing.expert_indices.flatten().bincount(minlength=experts.count)[: experts.count].tolist()
        self.fallbacks += [
            (experts.layer, expert) for expert, count in enumerate(counts) if count < MIN_TOKENS
        ]
        outputs = torch.zeros_like(routing.inputs)
        limit = CPU_BATCH_WEIGHTS if outputs.is_cpu else GPU_BATCH_WEIGHTS
        step = max(limit // (up.entry.rows * up.entry.columns), 1)
        for start in range(0, experts.count, step):
            assignments = {
                e: routing.select_expert(e) for e in range(start, min(start + step, experts.count))
            }
            # The routing weight scales an expert's output error, so it weights each token.
            inputs = {e: routing.inputs[tokens] for e, (tokens, _) in assignments.items()}
            up.fit(
                weights,
                {e: inputs[e] * routing_weights for e, (_, routing_weights) in assignments.items()},
                UP_DAMPING,
            )
            hidden = {e: experts.project_up(inputs.pop(e), up.read(e), e) for e in assignments}
            down.fit(
                weights,
                {e: hidden[e] * routing_weights for e, (_, routing_weights) in assignments.items()},
                DOWN_DAMPING,
            )
            for e, (tokens, routing_weights) in assignments.items():
                outputs.index_add_(
                    0, tokens, experts.project_down(hidden.pop(e), down.read(e), e).mul_(routing_weights)
                )
        return outputs


@dataclass(frozen=True)
class _Projection:
    """The up or the down matrices of a layer's experts, in the weight file."""

    storage: EntryStorage
    entry: QuantizedEntry

    def fit(self, weights: Weights, inputs: dict[int, Tensor], damping: Damping) -> None:
        entry = self.entry
        if not (fitted_experts := [expert for expert, rows in inputs.items() if len(rows) >= MIN_TOKENS]):
            return
        hessians = torch.stack(
            [estimate_hessian(inputs[expert], entry.columns, damping) for expert in fitted_experts]
        )
        matrices = torch.stack([assemble_matrix(entry, weights, expert) for expert in fitted_experts]).to(
            hessians.device
        )
        levels, scales = round_with_feedback(matrices, hessians, entry.bits, entry.block_size)
        for expert, *parts in zip(fitted_experts, levels, scales, strict=True):
            expert_levels, expert_scales = (part.contiguous().cpu().numpy() for part in parts)
            self.storage.write_matrix(expert, 0, pack_levels(expert_levels, expert_scales, entry.bits))

    def read(self, expert: int) -> Tensor:
        """The dequantized matrix, in the original row order and without padding."""
        rows = range(self.entry.rows)
        stored = torch.from_numpy(self.storage.dequantize(expert, rows))
        matrix = torch.empty(self.entry.used_rows, self.entry.parts[0].columns)
        for part_rows in map_rows_to_parts(self.entry, rows):
            matrix[list(part_rows.source)] = (
                stored[to_slice(part_rows.target), : part_rows.part.columns] / part_rows.part.scale
            )
        return matrix


def describe_fallbacks(fallbacks: Sequence[tuple[int, int]]) -> list[str]:
    if not fallbacks:
        return []
    listed = ", ".join(f"{layer}:{expert}" for layer, expert in fallbacks[:_MAX_LISTED_EXPERTS])
    suffix = ", ..." if len(fallbacks) > _MAX_LISTED_EXPERTS else ""
    return [
        f"{len(fallbacks)} experts saw fewer than {MIN_TOKENS} tokens, and were quantized without data "
        f"(layer:expert {listed}{suffix}). A longer or more varied text would reach them."
    ]
