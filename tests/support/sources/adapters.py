"""Adapters with random weights, made by peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(checkpoint, directory, base=None, vocab_size=None, **settings):
    """Returns the model with the adapter on it, not merged."""
    torch.manual_seed(0)
    model = base or AutoModelForCausalLM.from_pretrained(checkpoint, experts_implementation="eager")
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"]} | settings
    model = get_peft_model(model, LoraConfig(**settings))
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(directory, save_embedding_layers=bool(vocab_size))
    return model.eval()
