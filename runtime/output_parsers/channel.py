"""Post-processes the streamed text of a reply's content or reasoning."""

from collections.abc import Sequence


class TextChannel:
    """Ends at a stop string, and drops the newlines that only separate the text from a marker."""

    def __init__(self, stops: Sequence[str] = (), follows_marker: bool = True) -> None:
        self.stop_string: str | None = None  # the one that was found
        self._stops = stops
        self._strips_newlines = follows_marker
        self._stop_prefix = ""  # withheld, since it may be the start of a stop string
        self._newlines = ""

    def write(self, text: str) -> str:
        """Return the text that can be emitted now."""
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        text = self._stop_prefix + text
        matches = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        end, self.stop_string = min(matches) if matches else (self._find_stop_prefix(text), None)
        text, self._stop_prefix = self._newlines + text[:end], "" if matches else text[end:]
        trimmed = text.rstrip("\n")
        self._newlines = text[len(trimmed) :]
        return trimmed

    def finish(self, precedes_marker: bool) -> str:
        rest = self._newlines + self._stop_prefix
        return rest.rstrip("\n") if precedes_marker else rest

    def _find_stop_prefix(self, text: str) -> int:
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        return next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
