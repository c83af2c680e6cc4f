"""Silences the warnings that the probe's own work causes.

`warnings.catch_warnings` would silence every thread, and make Python forget which warnings it has
shown, so that the job's would appear again.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from threading import get_ident
from typing import Any


class _ThisThread:
    """Takes the place of a filter's message pattern, and matches any warning of one thread."""

    def __init__(self) -> None:
        self._thread = get_ident()

    def match(self, _message: str) -> bool:
        return get_ident() == self._thread


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    filters: Any = warnings.filters
    ignore = "ignore", _ThisThread(), Warning, None, 0
    filters.insert(0, ignore)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(ignore)
