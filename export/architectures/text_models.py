"""Language models that transformers has the code for, but that its `AutoModelForCausalLM` cannot build.

Each function gives the class, and imports it only when it is needed.
"""

from functools import cache
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast


def get_mistral4_class() -> Any:
    return transformers.Mistral4ForCausalLM


@cache
def make_step_class() -> Any:
    from transformers.models.step3p7 import Step3p7PreTrainedModel, Step3p7TextConfig, Step3p7TextModel

    class StepForCausalLM(Step3p7PreTrainedModel):
        """transformers puts a head on this text model only together with a vision tower."""

        config_class = Step3p7TextConfig
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = Step3p7TextModel(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, input_ids: Any = None, logits_to_keep: Any = 0, **inputs: Any) -> Any:
            output = self.model(input_ids, **inputs)
            logits_indices = (
                slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            )
            logits = self.lm_head(output.last_hidden_state[:, logits_indices])
            return CausalLMOutputWithPast(logits=logits, cache=output.cache)

    return StepForCausalLM
