"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ModelDirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="An exported model's directory.")]
Provider = Annotated[
    str | None, Option(metavar="P", help="qmoe (our CPU kernels; the default), cpu (stock), cuda or webgpu.")
]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. Default: one for each core.")]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="The memory limit, such as 8GB. Experts that do not fit stay on the disk."),
]
Cache = Annotated[
    str | None,
    Option(metavar="auto|int8|float16|float32", help="The KV cache on our kernels. Default: auto."),
]
ExpertsOn = Annotated[
    str | None,
    Option(metavar="cpu[:N]", help="Beside a GPU, keep the experts (of the first N layers) in RAM."),
]
AccuracyLevel = Annotated[
    int | None, Option(metavar="4", help="Allow int8 activations in a file that another tool exported.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


# The options of `load`, which say where and how a model runs.
_LOAD_OPTIONS = {
    "provider": Provider,
    "threads": Threads,
    "memory": Memory,
    "cache": Cache,
    "experts_on": ExpertsOn,
    "accuracy_level": AccuracyLevel,
}
_PREFIX_CACHE_OPTIONS = {
    "prefix_cache_directory": Annotated[
        str | None,
        Option("--prefix-cache-dir", metavar="DIR", help="Keep the caches of prompts here, across restarts."),
    ],
    "prefix_cache_size": Annotated[
        str | None, Option(metavar="SIZE", help="The size limit of --prefix-cache-dir. Default: 10GB.")
    ],
}


def load_with_prefix_cache(command: Callable[..., None]) -> Callable[..., None]:
    """As `with_load_options`, with the options of the prefix cache too."""
    return with_load_options(command, _LOAD_OPTIONS | _PREFIX_CACHE_OPTIONS)


def with_load_options(
    command: Callable[..., None], options: dict[str, Any] = _LOAD_OPTIONS
) -> Callable[..., None]:
    """Give a command the options of `load`. It receives those that were set as `load_options`."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        load_options = {name: value for name in options if (value := arguments.pop(name)) is not None}
        command(**arguments, load_options=load_options)

    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != "load_options"
    ]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    run_command.__signature__ = inspect.Signature([*command_parameters, *added])  # pyright: ignore[reportAttributeAccessIssue]
    return run_command
