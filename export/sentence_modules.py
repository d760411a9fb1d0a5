"""The files of sentence-transformers: modules.json, and one directory per module."""

import json
import re
from pathlib import Path

from ..custom_ops.errors import InputError
from ..runtime.model_format.json_file import read_file

MODULES_FILE = "modules.json"
_SETTINGS_FILES = (MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors")
FILE_PATTERNS = (*_SETTINGS_FILES, *(f"[0-9]*_*/{name}" for name in _MODULE_FILES))
_PICKLE_FILE = "pytorch_model.bin"


def read_module_directories(directory: Path) -> dict[str, str]:
    """{directory name: class name, such as Pooling}. The transformer module has no directory."""
    path = directory / MODULES_FILE
    if not path.is_file():
        return {}
    try:
        modules = {
            module["path"]: module["type"].rpartition(".")[2] for module in json.loads(read_file(path))
        }
        if all(re.fullmatch(r"(\w[\w-]*)?", name) for name in modules):
            return {name: class_name for name, class_name in modules.items() if name}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Download or save the model again.") from error
    raise InputError(f"{path} names a module that is not in a directory beside it. Save the model again.")


def collect_module_files(directory: Path) -> dict[str, bytes]:
    """{path relative to `directory`: contents}"""
    modules = read_module_directories(directory)
    for name, class_name in modules.items():
        has_weights = class_name == "Dense" or (directory / name / _PICKLE_FILE).exists()
        if has_weights and not (directory / name / _MODULE_FILES[1]).is_file():
            raise InputError(
                f"The module {name} has no safetensors weights. Save it again with sentence-transformers."
            )
    names = [*_SETTINGS_FILES, *(f"{module}/{name}" for module in modules for name in _MODULE_FILES)]
    return {name: read_file(directory / name) for name in names if (directory / name).is_file()}
