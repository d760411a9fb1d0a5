"""Maps a config to its task and to the transformers class for that task."""

from typing import Any

import transformers
from transformers import PreTrainedConfig

from ...runtime.model_format.spec import ModelTask
from . import get_architecture

_HEADS = {"ForSequenceClassification": ModelTask.CLASSIFICATION, "ForTokenClassification": ModelTask.TAGGING}
_MAPPINGS = {
    ModelTask.EMBEDDING: transformers.MODEL_MAPPING,
    ModelTask.CLASSIFICATION: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    ModelTask.TAGGING: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    ModelTask.SEQ2SEQ: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}


def get_model_task(config: PreTrainedConfig) -> ModelTask:
    """Derived from the class that saved the checkpoint."""
    class_name = str(next(iter(config.architectures or ()), ""))
    if task := next((task for head, task in _HEADS.items() if class_name.endswith(head)), None):
        return task
    # Diffusion models name themselves `...Model` too, and have a head.
    if class_name.endswith("Model") and class_name == getattr(
        select_model_class(config, ModelTask.EMBEDDING), "__name__", None
    ):
        return ModelTask.EMBEDDING
    return ModelTask.SEQ2SEQ if get_architecture(config).is_seq2seq else ModelTask.GENERATION


def select_model_class(config: PreTrainedConfig, task: ModelTask) -> Any:
    """None if transformers has no class, or if `AutoModelForCausalLM` selects it."""
    architecture = get_architecture(config)
    if task == ModelTask.GENERATION:
        return architecture.model_class and architecture.model_class()
    if task == ModelTask.EMBEDDING and architecture.is_seq2seq:
        return architecture.encoder_class and getattr(transformers, architecture.encoder_class)
    return _MAPPINGS[task].get(type(config), None)
