"""Finds the line that runs a wrapped model, by watching the calls of one step."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any

import torch

from ...core.hidden_hook import HiddenHook
from ...core.own_code import Site, is_own, site_of
from ...core.watcher import Watcher
from ...introspect.frame_tracer import MODULE_CALL

_DDP_MODULE = "torch.nn.parallel.distributed"
MAX_EVENTS = 500_000  # there may be no next step to end the search


class ForwardFinder:
    """It uses a profile function: a module hook would be pickled, and cause a recompilation."""

    def __init__(self, model: torch.nn.Module, watcher: Watcher) -> None:
        self.site: Site | None = None
        self.through_wrapper = False
        self._modules = {id(module) for module in model.modules()}
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        members = (member for kind in kinds for member in vars(kind).values())
        self._methods = {getattr(member, "__code__", None) for member in members}
        self._events = 0
        self._hook = HiddenHook("profile", watcher.guard(self._called))
        if self._hook.is_free:
            self._hook.install()
            watcher.keep(self.stop)

    def stop(self) -> None:
        self._hook.remove()

    def _called(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        self._hook.hide_in(frame.f_globals)
        if self._events > MAX_EVENTS:
            self.stop()
        if event != "call" or frame.f_code is not MODULE_CALL or not torch.is_grad_enabled():
            return
        if id(frame.f_locals.get("self")) not in self._modules:
            return
        self.stop()
        callers = [each for each, _ in traceback.walk_stack(frame)]
        self.through_wrapper = _DDP_MODULE in (each.f_globals.get("__name__") for each in callers)
        outside = (each for each in callers if is_own(each) and each.f_code not in self._methods)
        self.site = site_of(next(outside, None))
