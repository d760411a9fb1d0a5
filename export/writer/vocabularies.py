"""Tokenizers that are published without a tokenizer.json, and that `AutoTokenizer` cannot convert alone."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from ...custom_ops.torch.internals import TikTokenConverter, convert_tekken_tokenizer
from ...runtime.model_format.config_files import ModelConfigFiles
from ...runtime.model_format.file_names import CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from ..checkpoint.fetching.source import TEKKEN_FILE, TIKTOKEN_FILE

# A tiktoken file has only the merges. Kimi's pre-tokenizer pattern, which is in its remote code, is OpenAI's
# o200k pattern with two changes: Han characters form separate words, and no slash follows punctuation.
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    rf"\p{{Han}}+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_SPECIAL_TOKEN_COUNT = 256  # ids after the merges, of which the tokenizer's config names some
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def convert_vocabulary(source: ModelConfigFiles) -> Any:
    """A tokenizer of transformers for Mistral's or Kimi's files. None for any other checkpoint."""
    if TOKENIZER_FILE in source.files:
        return None
    if (source.directory / TEKKEN_FILE).exists():
        return _convert_tekken(source.directory / TEKKEN_FILE)
    settings, family = source.json(TOKENIZER_CONFIG_FILE), str(source.json(CONFIG_FILE).get("model_type"))
    is_kimi = settings.get("tokenizer_class") == "TikTokenTokenizer" or family.startswith("kimi")
    return _convert_kimi(source.directory / TIKTOKEN_FILE, settings) if is_kimi else None


def _convert_tekken(path: Path) -> Any:
    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # Mistral's models start every text with it
    return tokenizer


class _RanksConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's loader caches by path, and would return stale contents."""
        rows = filter(None, map(str.split, Path(tiktoken_url).read_text("utf-8-sig").splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in rows}


def _convert_kimi(path: Path, settings: dict[str, Any]) -> Any:
    codec = _RanksConverter(str(path), pattern=_KIMI_PATTERN).converted()
    first_id, added_tokens = codec.get_vocab_size(), settings.get("added_tokens_decoder") or {}
    for token in range(first_id, first_id + _KIMI_SPECIAL_TOKEN_COUNT):
        entry = added_tokens.get(str(token), {"content": f"<|reserved_token_{token}|>"})
        codec.add_tokens([AddedToken(entry["content"], special=entry.get("special", True), normalized=False)])
    if mismatched := [
        entry for token, entry in added_tokens.items() if codec.token_to_id(entry["content"]) != int(token)
    ]:
        raise ValueError(f"the id of {mismatched[0]['content']} does not follow those of {path.name}")
    roles = {
        role: name["content"] if isinstance(name, dict) else name
        for role in _ROLES
        if (name := settings.get(role))
    }
    return PreTrainedTokenizerFast(tokenizer_object=codec, **roles)
