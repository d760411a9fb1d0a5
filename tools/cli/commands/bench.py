"""`qmoe bench`"""

from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Option

from ..display import get_node_assignment_facts, show_facts, show_json
from ..options import Json, ModelDirectoryArgument, with_load_options
from ..progress_bars import open_progress_bars

if TYPE_CHECKING:
    from ...benchmark import BenchResult


@with_load_options
def bench(
    model_directory: ModelDirectoryArgument,
    prompt_tokens: Annotated[int, Option(metavar="N", help="Length of the prompt to prefill.")] = 512,
    new_tokens: Annotated[int, Option(metavar="N", help="Tokens to decode.")] = 64,
    context_tokens: Annotated[int, Option(metavar="N", help="Tokens in the cache before decoding.")] = 0,
    batch: Annotated[int, Option(metavar="N", help="Sequences decoded together.")] = 1,
    rounds: Annotated[int, Option(metavar="N", help="Report the median of this many.")] = 3,
    json: Json = False,
    *,
    load_options: dict[str, Any],
) -> None:
    """Time prefill and decode, and say which nodes ran where."""
    from ... import benchmark

    with open_progress_bars() as progress:
        result = benchmark.bench(
            model_directory,
            prompt_tokens=prompt_tokens,
            new_tokens=new_tokens,
            context_tokens=context_tokens,
            batch=batch,
            rounds=rounds,
            progress=progress,
            **load_options,
        )
    (show_json if json else show_bench)(result)


def show_bench(result: "BenchResult") -> None:
    rows = f", {result.batch} rows" if result.batch > 1 else ""
    context = f" after {result.context_tokens}" if result.context_tokens else ""
    decode = f"Decode, {result.new_tokens} tokens{context}{rows}"
    show_facts(
        {
            f"Prefill, {result.prompt_tokens} tokens": f"{result.prefill_tokens_per_s:,.1f} tokens/s",
            decode: f"{result.decode_tokens_per_s:,.1f} tokens/s",
            "Weights read for each token": result.weight_bytes_per_token
            and decimal(result.weight_bytes_per_token),
            "Cache for each token": decimal(result.cache_bytes_per_token),
            "Experts found in memory": None if result.hit_rate is None else f"{result.hit_rate:.1%}",
            "Read from the disk for each token": None
            if result.disk_bytes_per_token is None
            else decimal(result.disk_bytes_per_token),
            "Load": f"{result.load_seconds:.2f} s",
            "Memory": decimal(result.memory_bytes),
            "Memory limit": result.memory_limit and decimal(result.memory_limit),
            **get_node_assignment_facts(result.placement),
        }
    )
