"""`qmoe serve`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..options import ModelDirectoryArgument, load_with_prefix_cache

if TYPE_CHECKING:
    from ....runtime.model import Model
    from ...server.embedding_model import EmbeddingModel


def _create_default_option(metavar: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, rich_help_panel="Defaults, for requests that set none")


@load_with_prefix_cache
def serve(
    directory: ModelDirectoryArgument,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            envvar="QMOE_API_KEY",
            help="Require this key. May be repeated. The variable takes keys separated by spaces.",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The model's name in responses. Default: the directory's.")
    ] = None,
    max_running: Annotated[
        int, Option(metavar="N", min=1, max=64, help="Sequences that are generated at once.")
    ] = 16,
    max_waiting: Annotated[int, Option(metavar="N", min=0, help="Sequences that may be queued.")] = 128,
    max_context: Annotated[
        int | None,
        Option(metavar="N", min=2, help="The most tokens of a prompt and its reply. Default: the model's."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another host name for loopback. May be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A web page that may send requests. May be repeated.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template that replaces the model's.")
    ] = None,
    max_tokens: Annotated[int | None, _create_default_option("N")] = None,
    temperature: Annotated[float | None, _create_default_option("T")] = None,
    top_k: Annotated[int | None, _create_default_option("K")] = None,
    top_p: Annotated[float | None, _create_default_option("P")] = None,
    min_p: Annotated[float | None, _create_default_option("P")] = None,
    repetition_penalty: Annotated[float | None, _create_default_option("R")] = None,
    presence_penalty: Annotated[float | None, _create_default_option("X")] = None,
    frequency_penalty: Annotated[float | None, _create_default_option("X")] = None,
    think: Annotated[bool | None, _create_default_option("", "--think/--no-think")] = None,
    reasoning_effort: Annotated[str | None, _create_default_option("LEVEL")] = None,
    chat_template_kwargs: Annotated[str | None, _create_default_option("JSON")] = None,
    *,
    load_options: dict[str, Any],
) -> None:
    """Serve a model through the APIs of OpenAI and Anthropic."""
    from ....runtime.optional import require_packages

    with require_packages("Serving", "cachetools fastapi prometheus_client uvicorn"):
        from ...server.access import AccessPolicy
        from ...server.protocol import GenerationSettings
        from ...server.server import Server, create_listener, limit_malloc_arenas, resolve_host
        from ...server.service import Service

    limit_malloc_arenas()
    policy = AccessPolicy(resolve_host(host), api_key or (), allow_host or (), allow_origin or ())
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"min_p": min_p, "repetition_penalty": repetition_penalty}
    options |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
    options = {key: value for key, value in options.items() if value is not None}
    defaults = GenerationSettings(options, _parse_kwargs(chat_template_kwargs), think, reasoning_effort)
    defaults.validate()
    template_source = chat_template and _read_template(chat_template)
    with create_listener(policy.address, port) as listener:  # first, since a model may take minutes to load
        model = _load_model(directory, load_options, max_context, template_source)
        service = Service(model, name or directory.resolve().name, max_running, max_waiting, defaults)
        Server(service, policy).run_until_signal(listener)


def _load_model(
    path: Path, load_options: dict[str, Any], max_context: int | None, template_source: str | None
) -> "Model | EmbeddingModel":
    from dataclasses import replace

    from ....runtime.loading import load
    from ....runtime.model_format.directory import ModelDirectory
    from ....runtime.model_format.spec import ModelTask
    from ....runtime.tokenization.tokenizer import Tokenizer
    from ...server.embedding_model import EmbeddingModel

    directory = ModelDirectory.open(path)
    if directory.task == ModelTask.EMBEDDING:
        return EmbeddingModel(directory, load_options, max_context)
    model = load(path, **load_options)
    # A missing tokenizer or an invalid template fails now, and not in every request.
    _ = model.tokenizer
    if template_source:
        model.tokenizer = Tokenizer(directory.config_files, template_source)
        model.tokenizer.encode_chat([{"role": "user", "content": "Hello."}])
    if max_context:
        model.directory = replace(
            model.directory, context_length=min(max_context, model.directory.context_length)
        )
    return model


def _parse_kwargs(text: str | None) -> dict[str, Any]:
    from ....custom_ops.errors import InputError

    try:
        arguments = json.loads(text or "{}")
    except ValueError as error:
        raise InputError(f"--chat-template-kwargs is not valid JSON ({error}).") from error
    if not isinstance(arguments, dict):
        raise InputError("--chat-template-kwargs is not a JSON object.")
    return arguments


def _read_template(path: Path) -> str:
    from ....custom_ops.errors import InputError

    try:
        source = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read --chat-template {path} ({error}).") from error
    if not source.strip():
        raise InputError(f"--chat-template {path} is empty.")
    return source
