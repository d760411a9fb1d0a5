"""LoRA adapters in peft's format, merged into a checkpoint's tensors as they are read."""

from .adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILE, LoraAdapter
from .updates import ParameterUpdate, list_updates

__all__ = ["ADAPTER_CONFIG_FILE", "ADAPTER_WEIGHT_FILE", "LoraAdapter", "ParameterUpdate", "list_updates"]
