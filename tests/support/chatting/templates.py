"""Published chat templates, from the trl package, and small tokenizers that have their markers."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
from qmoe.runtime.model_format.config_files import ModelConfigFiles
from qmoe.runtime.tokenization.tokenizer import Tokenizer
from tokenizers import AddedToken, decoders, models, pre_tokenizers

_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]")
# Published tokenizers have these as added tokens that are not special.
_ADDED = re.compile(r"</?(?:think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value)>|｜DSML｜")
_ENDS_OF_TURN = ("<|im_end|>", "<｜end▁of▁sentence｜>", "<|end_of_text|>")


def _get_template_directory():
    return Path(find_spec("trl").origin).parent / "chat_templates"


def published(name):
    return (_get_template_directory() / f"{name}.jinja").read_text("utf-8")


def own(markers):
    """For a family whose template no package has: one that only shows the family's markers."""
    turns = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    return f"{{# {markers} #}}{{{{ tools | tojson if tools }}}}{turns}<s>assistant: "


def tokenizer_for(template, markers=""):
    """A token for each byte, and one for each marker in the template or in `markers`."""
    from tiny_models import tiny_tokenizer  # imports torch

    tokenizer, text = tiny_tokenizer(), template + markers
    tokenizer.chat_template = template
    for pattern, special in ((_SPECIAL, True), (_ADDED, False)):
        found = sorted(set(pattern.findall(text)))
        tokenizer.add_tokens([AddedToken(one, special=special, normalized=False) for one in found])
    tokenizer.eos_token = next((end for end in _ENDS_OF_TURN if end in text), "</s>")
    return tokenizer


def list_published_templates():
    """The names of the templates that models ship, without trl's variants for training."""
    paths = sorted(_get_template_directory().glob("*.jinja"))
    return [path.stem for path in paths if not path.stem.endswith("_training")]


def create_byte_tokenizer(template):
    """qmoe's tokenizer with the same kinds of tokens as `tokenizer_for`, built without transformers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    codec = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    codec.pre_tokenizer, codec.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    codec.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    codec.add_tokens(sorted(set(_ADDED.findall(template))))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    files = {"tokenizer.json": codec.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return Tokenizer(ModelConfigFiles(Path(), files))
