"""Replaces module-level functions for one thread, since other models in the process share them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

Function = Callable[..., Any]
Hooks = dict[tuple[ModuleType, str], Function]

_PATCH_LOCK = threading.RLock()  # patches must be undone in the reverse of their order


@contextlib.contextmanager
def patch_for_this_thread(find_hooks: Callable[[], Hooks]) -> Iterator[None]:
    """Within the block this thread calls the hooks, and every other thread the original functions.

    A lock serializes the block. `find_hooks` runs under that lock, so it sees the original functions.
    """
    with _PATCH_LOCK, contextlib.ExitStack() as stack:
        for (module, name), hook in find_hooks().items():
            stack.enter_context(
                mock.patch.object(module, name, _dispatch_by_thread(hook, getattr(module, name)))
            )
        yield


def _dispatch_by_thread(hook: Function, original: Function) -> Function:
    thread = threading.current_thread()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hook if threading.current_thread() is thread else original)(*args, **kwargs)

    return call
