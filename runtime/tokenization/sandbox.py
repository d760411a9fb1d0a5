"""The Jinja environment of chat templates. A template is its publisher's code, so it runs in a sandbox."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...custom_ops.errors import InputError

SAFE_JINJA = (3, 1, 6)  # earlier versions have known sandbox escapes
# Many templates take quadratic time in the message count. This bounds one conversation to seconds.
MAX_LOOKUPS = 10_000_000
_lookup_counter: ContextVar[Iterator[int] | None] = ContextVar("lookup_counter", default=None)


@contextmanager
def limit_lookups() -> Iterator[None]:
    """Allow `MAX_LOOKUPS` attribute and item lookups to all the templates rendered in this block."""
    token = _lookup_counter.set(count())
    try:
        yield
    finally:
        _lookup_counter.reset(token)


class _BoundedEnvironment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_lookup()
        return super().getitem(obj, argument)


def _count_lookup() -> None:
    if (counter := _lookup_counter.get()) and next(counter) >= MAX_LOOKUPS:
        raise InputError(f"The chat template needs more than {MAX_LOOKUPS:,} lookups. Send fewer messages.")


def create_environment() -> ImmutableSandboxedEnvironment:
    if tuple(int(part) for part in jinja2.__version__.split(".")[:3] if part.isdigit()) < SAFE_JINJA:
        raise InputError(
            f"jinja2 {jinja2.__version__} cannot run a chat template safely. Run `pip install -U jinja2`."
        )
    environment = _BoundedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers: dict[str, Any] = {
        "raise_exception": _raise_template_error,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "dict": _DictFactory(),
        "namespace": _PublicNamespace,
    }
    environment.globals.update(helpers)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant tokens for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _DictFactory:
    """Replaces `dict`, whose unbound methods, such as `dict.update`, could mutate any mapping."""

    fromkeys = staticmethod(dict.fromkeys)
    __call__ = staticmethod(dict)


class _PublicNamespace(Namespace):
    """Python and Jinja look up names such as `__html__` on a namespace, so a template may not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not define {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
