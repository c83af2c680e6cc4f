"""Notices mistakes in training that raise nothing. The checks load at the first backward pass."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ... import REPLAY, TRIAL
from ...core import events
from ...core.own_code import Site, site_of
from ...core.probe_frames import calling_frame
from ...core.session import current_session
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from .first_step import FirstStep

if TYPE_CHECKING:
    from .inspector import Inspector

ENGINE = "_engine_run_backward"
TRANSFORMERS = "transformers.modeling_utils"
Args = tuple[Any, ...]


class Switched(NamedTuple):
    """A model's latest call of `eval()`."""

    site: Site | None
    with_gradients: bool
    loading: bool  # `from_pretrained` made it


switches: SideTable[Switched] = SideTable()
scalers: SideTable[None] = SideTable()


class Porter:
    """Wraps the backward pass only during a look, so that other steps pay nothing."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._inspector: Inspector | None = None
        self._first_step = FirstStep(watcher)
        self._wrapped: Any = None
        self._wrapper: Any = None
        self._in_place = self._follows_transformers = False

    def watch_backward(self, on: bool) -> None:
        current = getattr(torch.autograd, ENGINE)
        if on and not self._in_place:
            if current is not self._wrapped:
                stand_in = SimpleNamespace(run=current)
                self._watcher.wrap(
                    stand_in, "run", before=self._before, after=self._after, failed=self._failed
                )
                self._wrapped, self._wrapper = current, stand_in.run
            setattr(torch.autograd, ENGINE, self._wrapper)
            self._in_place = True
        elif not on and current is self._wrapper:  # else it has been wrapped again since
            setattr(torch.autograd, ENGINE, self._wrapped)
            self._in_place = False

    def _before(self, args: Args, keywords: dict[str, Any]) -> None:
        if self._inspector is None:
            from .inspector import Inspector

            self._inspector = Inspector(self._watcher, self.watch_backward)
        with torch._C.DisableTorchFunction():  # the job's modes must not see the probe's reads
            self._inspector.before_backward(args, keywords)

    def _after(self, *_: object) -> None:
        if self._inspector:
            with torch._C.DisableTorchFunction():
                self._inspector.after_backward()

    def _failed(self, *_: object) -> None:
        if self._inspector:
            self._inspector.backward_failed()

    def epoch_began(self, feed: Any) -> None:
        if self._inspector:
            self._inspector.epoch_began(feed)

    def epoch_ended(self, feed: Any) -> None:
        if self._inspector:
            self._inspector.epoch_ended(feed)

    def module_built(self, *_: object) -> None:
        """The `eval` of transformers' models does not call torch's."""
        if not self._follows_transformers and (utilities := sys.modules.get(TRANSFORMERS)):
            base = vars(utilities).get("PreTrainedModel")
            self._follows_transformers = base is not None
            if base is not None and "eval" in vars(base):
                self._watcher.wrap(base, "eval", after=self._watcher.guard(self.switched))

    def optimizer_built(self, args: Args, _: object) -> None:
        self._first_step.optimizer_built(args[0])
        self.optimizer_began(args[0])

    def optimizer_began(self, optimizer: Any) -> None:
        if self._inspector:
            self._inspector.optimizer_began(optimizer)

    def switched(self, args: Args, _: object) -> None:
        caller = calling_frame()
        assert caller
        loading = "pretrained" in caller.f_code.co_name
        note = Switched(site_of(caller), torch.is_grad_enabled(), loading)
        inner = vars(args[0]).get("_modules", {})
        for model in (args[0], *(inner[name] for name in ("module", "_orig_mod") if name in inner)):
            switches.put(model, note)
            if self._inspector:
                self._inspector.switched(model)


def install(watcher: Watcher) -> None:
    if os.environ.get(REPLAY) or _is_timed():
        return
    porter = Porter(watcher)
    porter.watch_backward(True)
    watcher.keep(lambda: porter.watch_backward(False))
    # Guarded, since torch.compile traces these wrappers and refuses a method in their closures.
    watcher.wrap(torch.nn.Module, "eval", after=watcher.guard(porter.switched))
    watcher.wrap(torch.nn.Module, "__init__", after=watcher.guard(porter.module_built))
    watcher.wrap(torch.optim.Optimizer, "__init__", after=watcher.guard(porter.optimizer_built))
    watcher.wrap(torch.amp.GradScaler, "__init__", after=lambda args, _: scalers.put(args[0], None))
    watcher.subscribe(events.epoch_started, porter.epoch_began)
    watcher.subscribe(events.first_step_finished, porter.optimizer_began)
    watcher.subscribe(events.epoch_ended, porter.epoch_ended)


def _is_timed() -> bool:
    """A look would show in a profile of a few steps."""
    if not os.environ.get(TRIAL):
        return False

    return bool(current_session().settings.plan["kind"] != "check")
