"""A model's chat template, which renders a conversation as text."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Template, meta

from ...custom_ops.errors import InputError
from ..model_format.config_files import ModelConfigFiles
from ..model_format.file_names import OLD_TEMPLATE_FILE, TEMPLATE_FILE
from .sandbox import create_environment

# OpenAI's levels of `reasoning_effort` in ascending order, and other spellings of "none".
_EFFORT_RANKS = {"minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
_EFFORT_RANKS |= dict.fromkeys(("none", "off", "no_think"), 0)


class TemplateRefusalError(InputError):
    """The template raised an exception for these messages."""


def read_template_sources(config_files: ModelConfigFiles, config: Mapping[str, Any]) -> dict[str, str]:
    """The model's templates by name. Most have only `default`, and some another for `tool_use`."""
    try:
        if TEMPLATE_FILE in config_files.files:
            stored: Any = config_files.files[TEMPLATE_FILE].decode()
        else:
            stored = config.get("chat_template") or config_files.json(OLD_TEMPLATE_FILE).get("chat_template")
        if isinstance(stored, list):
            stored = {template["name"]: template["template"] for template in stored}
        sources = stored if isinstance(stored, dict) else {"default": stored}
        return {name: source.replace("\r\n", "\n") for name, source in sources.items() if source}
    except (UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The chat template in {config_files.directory} is invalid ({error!r}). Repair it."
        ) from error


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **named_tokens}
        self._environment = create_environment()

    @cached_property
    def variables(self) -> set[str]:
        """The names of the arguments that the template reads."""
        _ = self._compiled
        return meta.find_undeclared_variables(self._environment.parse(self.source))

    def has_literal(self, text: str) -> bool:
        return f"'{text}'" in self.source or f'"{text}"' in self.source

    def map_reasoning_effort(self, effort: Any) -> Any:
        """The supported level nearest to `effort`, the higher of two. Only "none" disables reasoning."""
        rank = _EFFORT_RANKS.get(effort) if isinstance(effort, str) else None
        levels = [level for level in self._effort_levels if rank == 0 or _EFFORT_RANKS[level]]
        if rank is None or not levels:
            return effort
        return min(levels, key=lambda level: (abs(_EFFORT_RANKS[level] - rank), -_EFFORT_RANKS[level]))

    def render(self, messages: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        """Both must be JSON data, since a template could call the methods of any other object."""
        compiled = self._compiled
        try:
            return compiled.render({**self._defaults, **arguments, "messages": messages})
        except InputError:
            raise
        except Exception as error:  # the publisher's code may raise any exception
            raise TemplateRefusalError(
                f"The model's chat template refuses these messages: {error}"
            ) from error

    @cached_property
    def _effort_levels(self) -> list[str]:
        """Those that the template names and accepts. gpt-oss's prints any value, and names only "medium"."""

        def render_level(level: str) -> str:
            with suppress(TemplateRefusalError):
                return self.render([{"role": "user", "content": "?"}], {"reasoning_effort": level})
            return ""

        if "any_level" in render_level("any_level"):
            return ["low", "medium", "high"]
        return [level for level in _EFFORT_RANKS if self.has_literal(level) and render_level(level)]

    @cached_property
    def _compiled(self) -> Template:
        try:
            return self._environment.from_string(self.source)
        except Exception as error:  # deep nesting fails in Python's compiler, not in Jinja's
            raise InputError(f"The model's chat template is invalid ({error}). Repair it.") from error
