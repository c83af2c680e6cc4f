"""Pairs each backward pass with the batches and the random state that it began from."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from . import rng
from .allowance import Allowance
from .loader_state import LoaderState
from .progress import progress
from .recent_batches import LIGHT_BYTES, MAX_BATCHES, BatchRecord, flat_bytes, ring

LIGHT_RUN = 32  # small batches that are not taken apart, after one that was flat
MAX_PASSES = 256  # of one optimizer step
KEPT_STEPS = 16  # small blocks that live long break up the heap that the activations use
_FLAT = (list, dict)
_READ_FAR_AHEAD = ("accelerate", "lightning", "pytorch_lightning")
_torch_state = torch.default_generator.get_state


class Epoch:
    """One epoch of one loader. The k-th backward pass uses its k-th batch."""

    __slots__ = ("_lag", "_trusted", "count", "current", "feed", "fetcher", "ordinal", "waiting")

    def __init__(self, feed: LoaderState, ordinal: int) -> None:
        self.feed = feed
        self.ordinal = ordinal  # among the epochs that this process began, of any loader
        self.count: dict[int | None, int] = {}  # batches so far, by worker
        self.waiting: deque[BatchRecord] = deque(maxlen=MAX_BATCHES)
        self.current: BatchRecord | None = None
        self.fetcher: Callable[[], object] | None = None  # without workers, a weak reference
        self._lag = 0
        self._trusted = 0

    def deliver(self, indices: Any, data: Any, keys: list[str] | None = None) -> None:
        passes.stop_coasting()
        if passes.fresh and passes.on_unused:
            passes.on_unused(passes.fresh[-1])
        self.admit(indices, data, keys)
        passes.mark()

    def admit(self, indices: Any, data: Any, keys: list[str] | None = None) -> None:
        feed = self.feed
        number = self.count.get(feed.worker, 0)
        self.count[feed.worker] = number + 1
        if self._trusted and type(data) in _FLAT and flat_bytes(data) <= LIGHT_BYTES:
            self._trusted -= 1
            delivery = BatchRecord(feed, indices, number, data.copy())
            ring.deliveries.append(delivery)
        else:
            delivery = BatchRecord(feed, indices, number)
            size, held = delivery.take_apart(data)
            ring.add(delivery, size, held)
            self._trusted = LIGHT_RUN * (feed.keeps_order and delivery.is_light(data, size))
        if keys and not delivery.keys:
            delivery.keys = keys
        self.waiting.append(delivery)
        if self not in passes.fresh:
            passes.fresh.append(self)

    def replace_latest(
        self, indices: Any, data: Any, keys: list[str] | None, worker: int | None, number: int
    ) -> None:
        """A replay hands the job another batch than the one that the loader made."""
        ring.deliveries.remove(self.waiting.pop())
        delivery = BatchRecord(self.feed, indices, number)
        ring.add(delivery, *delivery.take_apart(data))
        delivery.keys, delivery.worker = keys, worker
        self.waiting.append(delivery)

    @property
    def reads_ahead(self) -> bool:
        return self._lag != 1

    def take(self) -> BatchRecord | None:
        waiting = self.waiting
        if not self._lag:
            # The first pass shows how far ahead this loop reads. Without a framework, many
            # batches before the first pass were skipped, not read ahead.
            framework = any(name in sys.modules for name in _READ_FAR_AHEAD)
            self._lag = len(waiting) if framework or len(waiting) == 2 else 1
            passes.openings.setdefault(signature(self.feed), self.ordinal)
        while len(waiting) > self._lag:
            waiting.popleft()
        if waiting:
            self.current = waiting.popleft()
        return self.current


class BackwardPass(NamedTuple):
    step: int
    batches: list[BatchRecord | None]
    rng: Any


class BackwardPasses:
    def __init__(self) -> None:
        self.recent: deque[BackwardPass] = deque(maxlen=MAX_PASSES)
        self.fresh: deque[Epoch] = deque(maxlen=4)  # those that delivered since the last pass
        self.lanes: list[Epoch] = []  # those that the last pass drew from
        self.openings: dict[str, int] = {}  # each kind of loader's first epoch that was trained on
        self.rng: Any = None
        # A guarded hook for a lane whose last batch has had no backward pass when the next comes.
        self.on_unused: Callable[[Epoch], object] | None = None
        # While coasting, this fetcher's batches are only counted, and the latest one is held.
        self.coasting: object = None
        self.latest: tuple[Any, Any] | None = None
        self.skipped = 0
        self._marks_after_backward = False
        self._all_generators = Allowance(free_seconds=0.02, share=0.001)

    def start_coasting(self) -> bool:
        """Only where each pass takes one loader's newest batch, which can be paired later."""
        lane = self.lanes[0] if len(self.lanes) == 1 else None
        if lane and lane.fetcher and not (self._marks_after_backward or lane.reads_ahead):
            self.coasting, self.rng = lane.fetcher(), None
        return self.coasting is not None

    def stop_coasting(self, mid_pass: bool = False) -> None:
        """`mid_pass`: the latest batch is still in use."""
        if self.coasting is None:
            return
        lane, latest, skipped = self.lanes[0], self.latest, self.skipped
        self.coasting, self.latest, self.skipped = None, None, 0
        admitted = mid_pass and latest is not None
        lane.count[None] = lane.count.get(None, 0) + skipped - admitted
        if mid_pass and latest is not None:
            lane.admit(*latest)

    def mark(self) -> None:
        """The next forward pass starts from the latest mark."""
        now = perf_counter()
        if now >= self._all_generators.due_at:
            self.rng = rng.snapshot()
            self._all_generators.spend(now)
        elif torch.cuda.is_initialized():
            self.rng = {"torch": _torch_state(), "cuda": torch.cuda.get_rng_state()}
        else:
            self.rng = _torch_state()

    def finish(self, step: int) -> BackwardPass:
        if not step:
            progress.backward_before_first_step()
        fresh = self.fresh
        if len(fresh) == 1:
            self.lanes = [fresh.pop()]
        elif fresh:  # loaders in a `zip`, or an evaluation in between, which has ended
            self.lanes = [lane for lane in fresh if not lane.feed.ended or lane is fresh[-1]]
            fresh.clear()
        else:
            self._marks_after_backward = True
        made = BackwardPass(step, [lane.take() for lane in self.lanes], self.rng)
        self.recent.append(made)
        while self.recent[0].step < step - KEPT_STEPS:
            self.recent.popleft()
        if self._marks_after_backward:
            self.mark()
        return made


def signature(feed: LoaderState) -> str:
    """What tells one loader from another in a relaunch, where lines may have moved."""
    return f"{feed.kind} by {feed.batch_size}"


passes = BackwardPasses()
