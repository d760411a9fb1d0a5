"""lm-eval's command line, with the model type `qmoe`.

python -m qmoe.tools.evaluation --model qmoe --model_args pretrained=DIR --tasks hellaswag
"""

# pyright: reportMissingImports=false
# lm-eval is not among the packages for development: it brings SciPy, which slows transformers' import.

from itertools import groupby
from typing import Any

import numpy as np

from ..custom_ops.errors import InputError
from ..runtime.engine.scheduler import MAX_RUNNING
from ..runtime.loading import load
from ..runtime.optional import require_packages

with require_packages("Evaluating", "lm_eval"):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model
    from lm_eval.models.onnxruntime_ort import ONNXRuntimeLM
    from lm_eval.models.utils import normalize_gen_kwargs

MAX_LENGTH = 4096  # scoring holds the logits of all these positions at once


@register_model("qmoe")
class QmoeLM(ONNXRuntimeLM):
    """lm-eval's ONNX back end does the scoring. Further `model_args` go to `load`."""

    def __init__(self, pretrained: str, max_length: int = MAX_LENGTH, **options: Any) -> None:
        for name in ("device", "batch_size", "max_batch_size"):  # lm-eval gives these to every model
            options.pop(name, None)
        self.model = load(pretrained, **options)
        if self.model.is_diffusion:
            raise InputError("lm-eval scores tokens from left to right, which a diffusion model does not.")
        directory = self.model.directory
        super().__init__(str(directory.path), max_length=min(max_length, directory.context_length))

    def _load(self) -> None:
        pass

    def _forward_logits(self, tokens: list[int]) -> np.ndarray:
        runner = self.model.runner
        return runner.compute_logits(runner.create_cache(), tokens, len(tokens)).astype(
            np.float32, copy=False
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """With the model's start token, once, as lm-eval's back end for transformers does."""
        tokenizer = self.model.tokenizer
        tokens = tokenizer.encode(string, add_special_tokens=False)
        start = [] if add_special_tokens is False else tokenizer.start_tokens
        return tokens if tokens[:1] == start else start + tokens

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for settings, group in groupby(requests, lambda request: request.args[1]):
            options = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
            del options["do_sample"]  # the temperature says the same
            max_tokens, stops = options.pop("max_gen_toks"), list(filter(None, options.pop("until")))
            max_prompt_length = max(self.max_length - max_tokens, 1)
            prompts = [self.tok_encode(request.args[0])[-max_prompt_length:] for request in group]
            for start in range(0, len(prompts), MAX_RUNNING):
                group_prompts = prompts[start : start + MAX_RUNNING]
                answers += self.model.generate_batch(group_prompts, max_tokens, stop=stops, **options)
        return answers

    @property
    def tokenizer_name(self) -> str:
        return self.model.directory.path.name

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )


if __name__ == "__main__":
    cli_evaluate()
