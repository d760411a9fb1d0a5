"""Results on the standard output: tables, lines and JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from .plain_text import escape_control_characters

if TYPE_CHECKING:
    from ...export import Estimate
    from ..inspection import Inspection


def show_json(result: Any) -> None:
    print(json.dumps(_replace_non_finite(asdict(result)), default=str))


def get_node_assignment_facts(placement: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    return {f"Nodes on {provider}": format_counts(operators) for provider, operators in placement.items()}


def get_memory_facts(model: Estimate | Inspection) -> dict[str, object]:
    from ...runtime.memory_sizes import format_size

    return {
        "Memory to run, with every expert": model.run_memory and format_size(model.run_memory),
        "Least --memory": model.least_memory and format_size(model.least_memory),
        "Weights read for each token": decimal(model.bytes_per_token) if model.bytes_per_token else None,
        **(_describe_cache(model) if model.context_cache_bytes else {}),
    }


def _describe_cache(model: Estimate | Inspection) -> dict[str, object]:
    per_token = decimal(model.cache_bytes_per_token or 0)
    if model.sliding_window:
        past_window = decimal(model.cache_bytes_per_token_past_window or 0)
        per_token += f", and {past_window} past the sliding window of {model.sliding_window:,} tokens"
    return {
        "Cache for each token": per_token if model.cache_bytes_per_token else None,
        f"Cache for the full context of {model.context_length:,}": decimal(model.context_cache_bytes or 0),
    }


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def show_facts(facts: Mapping[str, object]) -> None:
    show_table((), ((name, value) for name, value in facts.items() if value not in (None, "")))


def show_table(headings: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
    from rich import box  # here, so that `qmoe run` need not wait for it
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD if headings else None, show_header=bool(headings))
    for heading in headings or ("", ""):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def show_lines(*lines: str) -> None:
    for line in lines:
        print(escape_control_characters(line))


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
