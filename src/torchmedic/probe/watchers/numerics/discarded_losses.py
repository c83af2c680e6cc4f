"""Finds the losses that a job computes and then discards before `backward`.

No hook sees such a loss, so it is looked for among the variables of the user's frames.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from itertools import islice
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._autograd import _get_sequence_nr as next_node

from ...core import events, optimizers
from ...core.backward_passes import BackwardPass, BackwardPasses, Epoch
from ...core.hidden_hook import HiddenHook
from ...core.own_code import Site, is_own, site_of
from ...core.scheduler import Backoff
from ...core.watcher import Watcher
from ...introspect.autograd_graph import ancestors
from ...introspect.frame_locals import drop_snapshot, lines_assigning
from ...introspect.heap import instances
from .faults import Faults
from .state import NumericsState, SkippedPasses

MAX_LOSSES = 64  # of one batch, and the size of a container that is searched
MIN_UNSEEN = 8  # forward passes after the last backward pass, where only the last loss is seen
CHECKS = Backoff(first=1)  # in discarded batches, while their losses are finite
_NAN_TESTS = ("isnan", "isinf", "isfinite", "item")
_YIELDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE


class DiscardedLosses:
    def __init__(self, watcher: Watcher, state: NumericsState, faults: Faults) -> None:
        self._state, self._faults, self._progress = state, faults, watcher.session.progress
        self._passes = BackwardPasses.current()
        self._count = 0
        self._last_check = 0  # the count at that time; 0 once its loss has turned out non-finite
        self._unchecked = 0  # the discarded batches just before this one
        self._first_node = 0  # of the batch that is being followed
        self._losses: dict[int, torch.Tensor] = {}  # by autograd node
        self._site: Site | None = None
        self._assignment = functools.lru_cache(maxsize=64)(_assignment)
        self._budget = watcher.budget("last loss", free_seconds=0.5, share=0.005)
        self._profiler = HiddenHook("profile", watcher.guard(self._on_profile_event))
        watcher.keep(self._profiler.remove)
        watcher.subscribe(events.epoch_ended, lambda _: self._stop_following(sys._getframe()))

    def batch_discarded(self, epoch: Epoch, first_node: int, is_first: bool) -> None:
        """This epoch's last batch made a graph from `first_node` on, and had no backward pass."""
        followed = self._profiler.remove()
        if not (epoch.waiting and _is_for_training(epoch)):
            return
        self._count += 1
        if is_first:  # the batch before it had no backward pass either
            self._unchecked = int(len(epoch.waiting) > 1)
        if not (followed or CHECKS.is_due(self._last_check, self._count)):
            self._unchecked = 0
            return
        self._first_node, self._last_check = first_node, self._count
        for frame in _own_frames(sys._getframe()):
            self._collect(frame)
            drop_snapshot(frame)
        losses, self._losses = list(self._losses.values()), {}
        site, self._site = self._site or site_of(sys._getframe()), None
        discarded = BackwardPass(self._progress.steps, [epoch.waiting[-1]], self._passes.rng)

        def report(loss: float) -> None:
            count, self._unchecked, self._last_check = self._unchecked + 1, 0, 0
            self._report(count, discarded, site, False, loss)

        self._state.checks.if_not_finite(losses, report)
        # A loss that is no variable of the loop must be caught in the function that makes it.
        if not (self._last_check if followed else losses) and self._profiler.is_free:
            self._unchecked += not followed
            self._first_node = next_node()
            self._profiler.install()

    def _report(
        self, count: int, bad_pass: BackwardPass, site: Site | None, estimated: bool, loss: float
    ) -> None:
        state = self._state
        state.passes += count
        state.next_node = next_node()
        self._faults.load_incidents().loss_is_not_finite(bad_pass, loss)
        skipped = SkippedPasses(state.passes - count + 1, state.passes, bad_pass, loss, site)
        self._faults.add_skipped(skipped._replace(before_backward=True, estimated=estimated))

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event == "c_call" else ""
        returns = event == "return" and not frame.f_code.co_flags & _YIELDS
        if name == "run_backward":
            self._stop_following(frame)
        elif (returns or name in _NAN_TESTS) and is_own(frame):
            self._collect(frame)

    def _stop_following(self, innermost: FrameType) -> None:
        """The batch that was being followed is trained on, or its epoch is over."""
        if self._profiler.remove():
            self._losses, self._site = {}, None
            for frame in _own_frames(innermost):
                drop_snapshot(frame)

    def _collect(self, frame: FrameType) -> None:
        for name, thing in list(frame.f_locals.items()):
            for node, loss in _losses_among([thing], self._first_node):
                if node > max(self._losses, default=-1):
                    self._site = self._assignment(frame.f_code, name) or self._site
                if len(self._losses) < MAX_LOSSES:
                    self._losses[node] = loss.detach()

    def check_last_loss(self, first_node: int, may_leave: bool) -> None:
        """Search the heap when training ends. Without a DataLoader, no other loss can be seen.

        `may_leave` says that the source has a way out of its loop at a non-finite loss.
        """
        started = perf_counter()
        if started < self._budget.due_at or not all(map(_is_for_training, self._passes.fresh)):
            return
        losses = _losses_among(instances(torch.Tensor)[0], first_node)
        node, loss = max(losses, key=lambda pair: pair[0], default=(0, None))
        self._budget.spend(started)
        if loss is None:
            return
        count = (node - first_node + 1) // max(_nodes_of_one_pass(loss, first_node), 1)
        if count >= MIN_UNSEEN or (may_leave and count == 1):
            last = BackwardPass(self._progress.steps, [], None)
            report = functools.partial(self._report, count, last, None, True)
            self._state.checks.if_not_finite([loss.detach()], report)


def _own_frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost.f_back) if is_own(frame)]


def _is_for_training(epoch: Epoch) -> bool:
    """An evaluation without `no_grad` makes graphs too."""
    loader = epoch.loader
    trained = (other.loader for other in BackwardPasses.current().epochs)
    if any(each.built == loader.built and each.signature == loader.signature for each in trained):
        return True
    return optimizers.awaiting_first_step() is not None


def _assignment(code: CodeType, name: str) -> Site | None:
    """Return the line that gives this variable its value, if only one does."""
    lines = lines_assigning(code, name)
    return Site(code.co_filename, lines.pop(), code.co_name) if len(lines) == 1 else None


def _losses_among(things: Iterable[Any], first_node: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each scalar whose autograd node is no older than that one, with its node's number."""
    for thing in things:
        kind = type(thing)
        if issubclass(kind, (dict, tuple)):
            held = dict.values(thing) if issubclass(kind, dict) else tuple.__iter__(thing)
            parts = list(islice(held, MAX_LOSSES))
        else:
            parts = [thing]
        for part in parts:
            if type(part) is torch.Tensor and part.requires_grad and part.numel() == 1:
                with contextlib.suppress(RuntimeError):  # a view whose base has changed since
                    node = part.grad_fn._sequence_nr() if part.grad_fn else -1
                    if first_node <= node < next_node():
                        yield node, part


def _nodes_of_one_pass(loss: torch.Tensor, first_node: int) -> int:
    """Count the nodes that were made from the oldest of this loss's graph to its own."""
    nodes: tuple[Any, ...] = (loss.grad_fn, *ancestors(loss.grad_fn))
    numbers = [n for node in nodes if first_node <= (n := node._sequence_nr()) < next_node()]
    return int(max(numbers) - min(numbers)) + 1
