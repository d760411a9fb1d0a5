import numpy as np
import pytest
import torch
from qmoe.export.checkpoint.parameters import Weights
from qmoe.export.source_model import SourceModel
from qmoe.export.verification.layerwise import MAX_BATCH_SIZE, LayerwiseModel, Observer
from transformers import AutoModelForCausalLM


def source_model(directory):
    model = SourceModel.open(directory, trust_remote_code=False)
    return LayerwiseModel(model.meta_model), model.open_checkpoint()


# Tied and scaled logits; transposed experts with biases and sinks; a routing bias; recurrent layers; no gate;
# a norm after each expert.
@pytest.mark.parametrize(
    "family", ["granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "ergo"]
)
def test_gives_the_logits_of_the_full_model(tiny_checkpoint, family):
    tokens = torch.randint(259, (MAX_BATCH_SIZE + 1, 12), generator=torch.Generator().manual_seed(0))
    full_model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family), experts_implementation="eager")
    model, weights = source_model(tiny_checkpoint(family))
    result = model.run(weights, tokens)
    logits = [model.compute_logits(weights, result, row, np.arange(4, 12)) for row in range(len(tokens))]
    torch.testing.assert_close(torch.stack(logits), full_model(tokens).logits[:, 4:], atol=1e-4, rtol=1e-4)


def test_holds_one_layer_at_a_time_and_never_all_its_experts(tiny_checkpoint):
    model, weights = source_model(tiny_checkpoint())
    resident = []

    class Watch(Observer):
        def run_experts(self, experts, weights: Weights, routing):
            resident.append([any(not p.is_meta for p in layer.parameters()) for layer in model.layers])
            assert all(parameter.is_meta for parameter in experts.module.parameters())
            return super().run_experts(experts, weights, routing)

    model.run(weights, torch.arange(8)[None], Watch())
    assert resident == [[True, False], [False, True]]
