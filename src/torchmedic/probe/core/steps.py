"""Counts optimizer steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import optimizers
from .progress import progress
from .watcher import Watcher

NESTING_FRAMES = 6  # an optimizer that wraps another calls it through a few decorators

listener: Callable[[Any], object] | None = None  # a guarded hook, for a few steps at a time
first_step_listeners: list[Callable[[Any], object]] = []  # guarded hooks, for each optimizer
_hooked = False
_plain: Callable[[], object] | None = None  # a reference to an optimizer that needs no look-up
_witness: tuple[torch.Tensor, int] | None = None  # the smallest weight, and its version


def install(watcher: Watcher) -> None:
    watcher.wrap(torch.optim.Optimizer, "__init__", after=optimizers.constructed)
    watcher.keep(register_optimizer_step_post_hook(watcher.guard(_stepped)))
    watcher.at_end(count_unhooked)


def _stepped(optimizer: Any, _args: object, _keywords: object) -> None:
    global _hooked, _plain, _witness
    if listener:
        listener(optimizer)
    if _plain and _plain() is optimizer:
        return progress.step()
    known = optimizers.known(optimizer)
    if known.inner is None:
        _hooked, _witness = True, None
        known.inner = _is_nested() or _part_of_step() is not None
        _plain = _plain if known.inner else known.reference
        for first_step in first_step_listeners:
            first_step(optimizer)
    # A subclass's step may call its parent's, so one optimizer can be both inner and outer.
    if not (known.inner and (_is_nested() or _part_of_step())):
        progress.step()
    return None


def _is_nested() -> bool:
    step = sys._getframe(3)
    frame = step.f_back
    for _depth in range(NESTING_FRAMES):
        if frame is None or frame.f_code is step.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def _part_of_step() -> object:
    """DeepSpeed's ZeRO steps the optimizer once for each group of weights, numbered from 0."""
    frame = sys._getframe(3).f_back
    for _depth in range(NESTING_FRAMES):
        if frame is None:
            break
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "_optimizer_step" and module.startswith("deepspeed."):
            return frame.f_locals.get("group_no", frame.f_locals.get("sub_group_id"))
        frame = frame.f_back
    return None


def count_unhooked() -> None:
    """A compiled `optimizer.step` calls no hook. Between two passes it shows in the weights."""
    global _witness
    if _hooked or "torch._dynamo" not in sys.modules:
        _witness = None
        return
    if _witness and _witness[0]._version != _witness[1]:
        progress.step()
        progress.save()
    oldest = optimizers.oldest()
    held = () if oldest is None else optimizers.parameters(oldest)
    trained = min((p for p in held if p.grad is not None), key=torch.Tensor.numel, default=None)
    _witness = None if trained is None else (trained.detach(), trained._version)
