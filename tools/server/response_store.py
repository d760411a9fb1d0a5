"""The conversations and output items that later requests to /v1/responses refer to by id."""

import json
import threading
from collections import defaultdict

from cachetools import LRUCache

from .protocol import Json

MAX_BYTES_PER_KEY = 64 << 20
MAX_ENTRY_BYTES = 16 << 20
_ENTRY_OVERHEAD_BYTES = 512  # an upper bound for an entry's key and bookkeeping


class ResponseStore:
    """In memory, with one LRU cache for each API key, so that a client cannot evict another's entries."""

    def __init__(self) -> None:
        self._caches: defaultdict[str, LRUCache[tuple[str, str], str]] = defaultdict(
            lambda: LRUCache(MAX_BYTES_PER_KEY, getsizeof=lambda text: len(text) + _ENTRY_OVERHEAD_BYTES)
        )
        self._lock = threading.Lock()

    def put_items(self, api_key: str, cache_salt: str, entry_id: str, items: list[Json]) -> None:
        if len(text := json.dumps(items)) <= MAX_ENTRY_BYTES:
            with self._lock:
                self._caches[api_key][cache_salt, entry_id] = text

    def get_items_json(self, api_key: str, cache_salt: str, entry_id: str) -> str | None:
        with self._lock:
            return self._caches[api_key].get((cache_salt, entry_id))
