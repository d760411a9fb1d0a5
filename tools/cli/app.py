"""The `qmoe` command. Each command imports what it needs, so that `--help` and `run` start at once."""

import io
import os
import sys
from typing import Annotated

import typer
from typer import Option

from .commands import bench, export, inspect, run, serve, tune, validate
from .plain_text import escape_control_characters

BAD_INPUT = 2

app = typer.Typer(
    help="Export Mixture-of-Experts checkpoints to 4/8-bit ONNX, run them fast, and validate them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    export.export,
    run.run,
    serve.serve,
    validate.validate,
    bench.bench,
    inspect.inspect,
    tune.tune,
):
    app.command()(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"qmoe {version('qmoe')}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print qmoe's version.")
    ] = False,
) -> None:
    pass


def _dispatch() -> None:
    try:
        app()
    except ModuleNotFoundError:
        from ...runtime.optional import require_full_install

        with require_full_install("This command"):
            raise


def main() -> None:
    # Their log lines and progress bars would corrupt qmoe's. Both are read when the libraries are imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch()
    except Exception as error:
        from ...custom_ops.errors import InputError  # its package loads ONNX Runtime

        if not isinstance(error, InputError):
            raise
        print(escape_control_characters(f"qmoe: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT)
