"""What is particular to a family, in one table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from ..checkpoint.layout import Layout
from . import aliases, layouts, minimax, seq2seq, text_models


@dataclass(frozen=True)
class ArchitectureSpec:
    """Most families need none."""

    # A pattern for saved tensors that follow from the config. The graph may leave them unused.
    derived: str | None = None
    # The values that the graph assumes of a module's derived tensors, given its saved ones. Both by name.
    assumed: Callable[[Any, Callable[[str], Any]], Mapping[str, Any]] | None = None
    # For a model that transformers lacks: its config's fields as those of a family that computes the same.
    alias: Callable[[aliases.Fields], aliases.Fields] | None = None
    # Gives the model's class, if `AutoModelForCausalLM` has none.
    model_class: Callable[[], Any] | None = None
    layout: Layout = field(default_factory=Layout)  # of its published checkpoints
    # A diffusion model's mask token and that token's usual id, if its published config names neither.
    mask_token: tuple[str, int] | None = None
    is_seq2seq: bool = False  # it has an encoder and a decoder
    encoder_class: str | None = None  # transformers' name for the encoder alone
    # The config's fields in the self-check's copy, for a family that the general rules cannot shrink.
    small_fields: Mapping[str, Any] = field(default_factory=dict)
    # Corrects a live model where transformers computes the family wrongly. The note tells the user so.
    repair: Callable[[Any], None] | None = None
    note: str | None = None


ARCHITECTURES = {
    "bailing_moe": ArchitectureSpec(alias=aliases.convert_ling_config, layout=layouts.LING),
    "kimi_k2": ArchitectureSpec(alias=aliases.convert_kimi_k2_config),
    "llada": ArchitectureSpec(alias=aliases.convert_llada_config, mask_token=("<|mask|>", 156895)),
    "llada2_moe": ArchitectureSpec(alias=aliases.reject_llada2_config),
    "minimax": ArchitectureSpec(
        derived=r"\.(slope_rate|(query|key|diagonal)_decay)$",
        assumed=minimax.compute_minimax_decay_tables,
    ),
    "mistral4": ArchitectureSpec(model_class=text_models.get_mistral4_class),
    "nllb-moe": ArchitectureSpec(
        is_seq2seq=True,
        small_fields=seq2seq.SMALL_NLLB,
        repair=seq2seq.repair_nllb,
        note=seq2seq.NLLB_NOTE,
    ),
    "qwen3_omni_moe_text": ArchitectureSpec(
        alias=aliases.convert_qwen3_omni_config, layout=layouts.QWEN3_OMNI
    ),
    "qwen3_vl_moe_text": ArchitectureSpec(alias=aliases.convert_qwen3_vl_config, layout=layouts.QWEN3_VL),
    "step3p5": ArchitectureSpec(model_class=text_models.make_step_class, layout=layouts.STEP),
    "switch_transformers": ArchitectureSpec(
        is_seq2seq=True,
        encoder_class="SwitchTransformersEncoderModel",
        small_fields=seq2seq.SMALL_SWITCH,
    ),
}


def get_architecture(config: PreTrainedConfig) -> ArchitectureSpec:
    return ARCHITECTURES.get(config.model_type, ArchitectureSpec())
