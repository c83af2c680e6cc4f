"""A trace or profile function that `sys.gettrace()` and `sys.getprofile()` do not show.

Libraries take one for a debugger, and then use no loader workers or skip compilation.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, Literal

_GETTERS = {"gettrace": sys.gettrace, "getprofile": sys.getprofile}


def is_any_set() -> bool:
    """Whether this thread has a trace or profile function, hidden or not."""
    return any(get() is not None for get in _GETTERS.values())


class HiddenHook:
    """While it is installed, a stand-in for the getter returns what was there before."""

    def __init__(self, kind: Literal["trace", "profile"], hook: Callable[..., Any]) -> None:
        self._hook = hook
        self._getter_name, self._setter_name = f"get{kind}", f"set{kind}"
        self._get = _GETTERS[self._getter_name]
        self._previous: Any = None
        self._thread: int | None = None
        self._namespaces: list[dict[str, Any]] = []

        @functools.wraps(self._get)
        def stand_in() -> Any:
            return self._previous if self.is_installed else self._get()

        self._stand_in = stand_in

    @property
    def is_free(self) -> bool:
        """This thread has no such function yet."""
        return self._get() is None

    @property
    def is_installed(self) -> bool:
        return self._get() is self._hook

    def install(self) -> None:
        self._previous, self._thread = self._get(), get_ident()
        self.hide_in(vars(sys))
        frame: FrameType | None = sys._getframe(1)
        while frame:
            self.hide_in(frame.f_globals)
            frame = frame.f_back
        getattr(sys, self._setter_name)(self._hook)

    def hide_in(self, namespace: dict[str, Any]) -> None:
        """The hook calls this with each new frame's globals, for `from sys import gettrace`."""
        if namespace.get(self._getter_name) is self._get:
            namespace[self._getter_name] = self._stand_in
            self._namespaces.append(namespace)

    def remove(self) -> bool:
        """False if it was not in place: the job has set its own, or this is another thread."""
        installed = self.is_installed
        if installed:
            getattr(sys, self._setter_name)(self._previous)
        while self._namespaces and self._thread == get_ident():
            namespace = self._namespaces.pop()
            if namespace.get(self._getter_name) is self._stand_in:
                namespace[self._getter_name] = self._get
        return installed
