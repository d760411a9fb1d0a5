"""Downloads from the Hugging Face Hub."""

import errno
import itertools
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from ...custom_ops.errors import InputError
from .file_names import CONFIG_FILES, GENAI_FILE, MANIFEST_FILE

Result = TypeVar("Result")
MAX_RETRIES = 5
MAX_RETRY_DELAY_SECONDS = 600  # twice the Hub's rate-limit window
_RETRIED_STATUS_CODES = (429, 502, 503, 504)
_EXPORT_MARKERS = [MANIFEST_FILE, GENAI_FILE]  # an export has one of these, and a checkpoint neither
# The first matching type applies.
_ERROR_MESSAGES = {
    hub_errors.HFValidationError: "There is no directory {0}, and that is not a Hub id. Check the path.",
    hub_errors.GatedRepoError: "{0} is gated. Accept its terms at https://huggingface.co/{0}, then run "
    "`hf auth login`.",
    hub_errors.RevisionNotFoundError: "{0} has no such revision. Name one of its branches, tags or commits.",
    hub_errors.RepositoryNotFoundError: "{0} is neither a directory nor a model on the Hub. Check the "
    "spelling; for a private model, run `hf auth login`.",
    hub_errors.SafetensorsParsingError: "{0} has no readable safetensors weights. Use a copy that has them.",
    (OSError, httpx2.HTTPError): "{0} is not a directory, and cannot be fetched from the Hub ({1}). Check "
    "the name and the network, or name a directory that holds the model.",
}


class HubError(InputError):
    """A Hub request failed. Files that were downloaded earlier remain valid."""


def is_export(name: str | os.PathLike[str]) -> bool:
    """Whether a directory or a Hub id holds an exported model."""
    try:
        directory = (
            Path(name) if os.path.lexists(name) else download_snapshot(os.fspath(name), _EXPORT_MARKERS)
        )
    except HubError:  # opening it as a checkpoint reports the error
        return False
    return any((directory / marker).is_file() for marker in _EXPORT_MARKERS)


def download_export(name: str) -> Path:
    """Return an export's snapshot directory. A checkpoint is rejected before any weight is downloaded."""
    directory = download_snapshot(name, [*_EXPORT_MARKERS, *CONFIG_FILES])
    if not is_export(directory):
        raise InputError(
            f"{name} is not an exported model. If it has safetensors weights (qmoe does not read GGUF), "
            f"export it first: `qmoe export {name} -o DIR`."
        )
    return download_snapshot(name, ["*.onnx", "*.onnx.data"], directory.name, show_progress=True)


def download_snapshot(
    name: str, patterns: list[str], revision: str | None = None, show_progress: bool = False
) -> Path:
    with nullcontext() if show_progress else disable_progress_bars():
        return Path(call_hub(hub.snapshot_download, name, revision=revision, allow_patterns=patterns))


def call_hub(function: Callable[..., Result], repo_id: str, *args: Any, **kwargs: Any) -> Result:
    """Call a huggingface_hub function, retry transient HTTP errors, and raise others as `HubError`."""
    attempts = itertools.count()
    while True:
        try:
            return function(repo_id, *args, **kwargs)
        except Exception as error:
            if (delay := _get_retry_delay(error, next(attempts))) is None:
                raise _translate_error(error, repo_id) from error
        time.sleep(delay)


def _get_retry_delay(error: Exception, attempt: int) -> float | None:
    """Seconds to wait, from Retry-After (seconds or a date) or exponential backoff. None: do not retry."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if response is None or response.status_code not in _RETRIED_STATUS_CODES or attempt == MAX_RETRIES:
        return None
    header = response.headers.get("Retry-After", "")
    date = parsedate_tz(header)
    delay = int(header) if header.isdecimal() else mktime_tz(date) - time.time() if date else 2**attempt
    return max(delay, 0) if delay <= MAX_RETRY_DELAY_SECONDS else None


def _translate_error(error: Exception, repo_id: str) -> HubError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HubError(f"The disk filled up while downloading {repo_id}. Free some space, or move HF_HOME.")
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    for error_type, message in _ERROR_MESSAGES.items():
        if isinstance(error, error_type):
            return HubError(message.format(repo_id, cause))
    raise error
