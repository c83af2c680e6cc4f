"""Finds the losses that a job computes and then discards before `backward`.

No hook sees such a loss, so it is looked for among the variables of the user's frames.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from time import perf_counter
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch._C._autograd import _get_sequence_nr as next_node

from ...core import events, optimizers
from ...core.backward_passes import BackwardPass, BackwardPasses, Epoch
from ...core.hidden_hook import HiddenHook
from ...core.own_code import Site, is_own, site_of
from ...core.scheduler import TimeBudget
from ...core.session import current_session
from ...introspect.frame_locals import drop_snapshot
from ...introspect.heap import instances

if TYPE_CHECKING:
    from . import Sentry

MAX_LOSSES = 64  # of one batch, and the size of a container that is searched
MIN_UNSEEN = 8  # forward passes after the last backward pass, where only the last loss is seen
_TESTS = ("isnan", "isinf", "isfinite", "item")
_YIELDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Discarded:
    def __init__(self, sentry: Sentry) -> None:
        self._sentry = sentry
        self._count = self._next_check = 0
        self._uncounted = 0  # those just before this one that were not looked at
        self._since = 0  # the first autograd node of the batch that is being followed
        self._losses: dict[int, torch.Tensor] = {}  # by autograd node
        self._site: Site | None = None
        self._searches = TimeBudget(free_seconds=0.5, share=0.005)
        assert sentry.watcher
        self._profiler = HiddenHook("profile", sentry.watcher.guard(self._on_event))
        sentry.watcher.keep(self.stop_following)
        sentry.watcher.subscribe(events.epoch_ended, lambda _: self.abandon(sys._getframe()))

    def batch_discarded(self, lane: Epoch, first_node: int, is_first: bool) -> None:
        """This lane's last batch made a graph from `first_node` on, and had no backward pass."""
        followed = self.stop_following()
        if not (lane.waiting and is_for_training(lane)):
            return
        self._count += 1
        # The batch before the first that is known to be discarded had no backward pass either.
        self._uncounted = int(len(lane.waiting) > 1) if is_first else self._uncounted
        if self._count < self._next_check and not followed:
            self._uncounted = 0
            return
        self._since = first_node
        frame: FrameType | None = sys._getframe()
        while frame:
            if is_own(frame):
                self._collect(frame)
                drop_snapshot(frame)
            frame = frame.f_back
        losses, self._losses = list(self._losses.values()), {}
        made = BackwardPass(
            current_session().progress.steps, [lane.waiting[-1]], BackwardPasses.current().rng
        )
        site, self._site = self._site or site_of(sys._getframe()), None
        self._next_check = 2 * self._count
        self._sentry.if_not_finite(losses, functools.partial(self._skipped, made, site))
        # A loss that is no variable of the loop must be caught in the function that makes it.
        if (self._next_check == 0 if followed else not losses) and self._profiler.is_free:
            self._uncounted += not followed
            self._since = next_node()
            self._profiler.install()

    def _skipped(self, made: BackwardPass, site: Site | None, loss: float) -> None:
        count, self._uncounted, self._next_check = self._uncounted + 1, 0, 0
        self._sentry.skipped_before_backward(count, made, loss, site)

    def stop_following(self, *_: object) -> bool:
        return self._profiler.remove()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event == "c_call" else ""
        returns = event == "return" and not frame.f_code.co_flags & _YIELDS
        if name == "run_backward":
            self.abandon(frame.f_back)
        elif (returns or name in _TESTS) and is_own(frame):
            self._collect(frame)

    def abandon(self, frame: FrameType | None) -> None:
        """The batch that was being followed is trained on, or its epoch is over."""
        if self.stop_following():
            self._losses, self._site = {}, None
            for each, _ in traceback.walk_stack(frame) if frame else ():
                if is_own(each):
                    drop_snapshot(each)

    def _collect(self, frame: FrameType) -> None:
        for name, thing in list(frame.f_locals.items()):
            for node, loss in _losses_among([thing], self._since):
                if node > max(self._losses, default=-1):
                    self._site = _assignment(frame.f_code, name) or self._site
                if len(self._losses) < MAX_LOSSES:
                    self._losses[node] = loss.detach()

    def look_back(self, first_node: int, may_leave: bool) -> None:
        """When training ends. Without a DataLoader only the last loss is left to be seen.

        `may_leave`: the source has a way out of its loop for such a loss.
        """
        started = perf_counter()
        if started < self._searches.due_at or not all(
            map(is_for_training, BackwardPasses.current().fresh)
        ):
            return
        node, loss = max(
            _losses_among(instances(torch.Tensor)[0], first_node),
            key=lambda pair: pair[0],
            default=(0, None),
        )
        self._searches.spend(started)
        if loss is None:
            return
        count = (node - first_node + 1) // max(_nodes_of_one_pass(loss, first_node), 1)
        if count >= MIN_UNSEEN or (may_leave and count == 1):
            made = BackwardPass(current_session().progress.steps, [], None)
            report = functools.partial(self._sentry.skipped_before_backward, count, made)
            self._sentry.if_not_finite([loss.detach()], lambda value: report(value, None, True))


def is_for_training(lane: Epoch) -> bool:
    """An evaluation without `no_grad` makes graphs too."""
    feed = lane.loader
    trained = (other.loader for other in BackwardPasses.current().epochs)
    if any(other.built == feed.built and other.signature == feed.signature for other in trained):
        return True
    return optimizers.awaiting_first_step() is not None


@functools.lru_cache(maxsize=64)
def _assignment(code: CodeType, name: str) -> Site | None:
    """The line that gives this variable its value, if only one does."""
    starts, line, lines = dict(dis.findlinestarts(code)), 0, set()
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith("STORE_") and instruction.argval == name:
            lines.add(line)
    return Site(code.co_filename, lines.pop(), code.co_name) if len(lines) == 1 else None


def _losses_among(things: Iterable[Any], first_node: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The single numbers in a graph that is no older than that node, each with its own node."""
    for thing in things:
        kind = type(thing)
        if issubclass(kind, (dict, tuple)):
            held = dict.values(thing) if issubclass(kind, dict) else tuple.__iter__(thing)
            parts = [part for part, _ in zip(held, range(MAX_LOSSES), strict=False)]
        else:
            parts = [thing]
        for part in parts:
            if type(part) is torch.Tensor and part.requires_grad and part.numel() == 1:
                with contextlib.suppress(RuntimeError):  # a view whose base has changed since
                    node = part.grad_fn._sequence_nr() if part.grad_fn else -1
                    if first_node <= node < next_node():
                        yield node, part


def _nodes_of_one_pass(loss: torch.Tensor, first_node: int) -> int:
    """From the oldest node of this loss's graph to its own."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    numbers = [n for node in seen if first_node <= (n := node._sequence_nr()) < next_node()]
    return max(numbers) - min(numbers) + 1
