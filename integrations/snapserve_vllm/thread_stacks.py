"""Reading which functions another thread is in, while it runs."""

import contextlib
import gc
import inspect
import sys
import threading
from collections.abc import Iterator
from types import CodeType

_CAN_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_threshold_lock = threading.Lock()


def functions_of(thread: int) -> set[str] | None:
    """The qualified names on the thread's stack. None if only a part of the stack could be read."""
    stack: list[CodeType] = []
    with _without_collections():
        frame = sys._current_frames().get(thread)
        while frame:
            stack.append(frame.f_code)
            frame = frame.f_back
    # A generator that has yielded meanwhile no longer leads to its caller.
    if stack and stack[-1].co_flags & _CAN_BE_SUSPENDED:
        return None
    return {code.co_qualname for code in stack}


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Python 3.11 may collect garbage in the middle of reading a frame. The thread can then leave that frame, and the
    read crashes the process.

    This does not use `gc.disable`, because enabling it again could undo another thread's own `gc.disable`.
    """
    with _threshold_lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)
