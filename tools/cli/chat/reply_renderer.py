"""Shows one reply: the answer on the standard output, and all else on the standard error."""

import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from ....runtime.model import Model
from ....runtime.output_parsers.reply import Delta
from ....runtime.progress import Progress
from ..plain_text import escape_control_characters
from ..progress_bars import open_progress_bars

if TYPE_CHECKING:
    from rich.live import Live

MASK_SYMBOL = "·"
LONG_PROMPT = 512  # tokens that are not cached
DIM, NORMAL = "\x1b[2m", "\x1b[22m"


class ReplyRenderer:
    def __init__(self, model: Model, shows_text: bool) -> None:
        self._model = model
        self._shows_text = shows_text
        self._is_terminal = sys.stderr.isatty()
        self._dims = self._is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._transient_views = ExitStack()  # closed when the first text arrives
        self._bar: Progress | None = None
        self._view: Live | None = None
        self._pending_delta = Delta()  # buffered until a diffusion model's view closes
        self._is_reasoning = False
        self._has_answer = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._view = None
        self.show(self._pending_delta)
        self._end_reasoning()
        if self._shows_text and (self._has_answer or error is None):
            print(flush=True)

    def show_prefill(self, done: int, total: int) -> None:
        """A bar, for a long prompt."""
        if self._bar is None and total - done >= LONG_PROMPT and self._is_terminal:
            self._bar = self._transient_views.enter_context(open_progress_bars())
        if self._bar:
            self._bar("Reading the prompt", done, total)

    def show_draft(self, draft: list[int | None]) -> None:
        """A diffusion model's unfinished answer, with a dot for each masked token."""
        if not self._is_terminal:
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._view is None:
            view = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._view = self._transient_views.enter_context(view)
        pieces = (MASK_SYMBOL if token is None else self._model.tokenizer.decode([token]) for token in draft)
        self._view.update(Text(escape_control_characters("".join(pieces))), refresh=True)

    def show(self, delta: Delta) -> None:
        if self._view:
            self._pending_delta.extend(delta)
            return
        self._transient_views.close()
        if self._shows_text and delta.reasoning:
            self._is_reasoning, text = True, escape_control_characters(delta.reasoning)
            print(f"{DIM}{text}{NORMAL}" if self._dims else text, end="", file=sys.stderr, flush=True)
        if self._shows_text and delta.content:
            self._end_reasoning()
            self._has_answer = True
            print(escape_control_characters(delta.content), end="", flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)
