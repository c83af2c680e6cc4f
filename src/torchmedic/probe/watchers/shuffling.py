"""Notices a DistributedSampler that deals the same batches in one epoch after another."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..core import optimizers
from ..core.backward_passes import BackwardPasses, Epoch
from ..core.loaders import Loaders
from ..core.own_code import Site, builder_of, frame_at, site_of
from ..core.session import current_session
from ..core.sheet import Sheet
from ..core.side_table import SideTable
from ..core.watcher import Watcher

# These pass a sampler's order on. A batch sampler of the job's own may shuffle it again.
KEEP_ORDER = ("torch.utils.data.sampler", "accelerate.data_loader")
MAX_DECKS = 8
FEWEST_BATCHES = 2  # in one batch the order does not matter
MAX_STEPS_A_BATCH = 3  # a loader that is read more seldom feeds an evaluation

Args = tuple[Any, ...]


class ShuffledEpoch(NamedTuple):
    lane: Epoch
    step: int  # its first
    loop: Site | None
    number: object  # the sampler's own count
    order: tuple[object, ...]  # all that decides it

    def was_trained_on(self) -> bool:
        dealt, steps = sum(self.lane.count.values()), current_session().progress.steps - self.step
        used = [
            batch.loader
            for made in list(BackwardPasses.current().recent)
            for batch in made.batches
            if batch
        ]
        return (
            dealt >= FEWEST_BATCHES
            and 0 < steps <= MAX_STEPS_A_BATCH * dealt
            and (self.lane in BackwardPasses.current().epochs or self.lane.loader in used)
        )


class Deck:
    """One sampler's epochs. Only those that were trained on count: evaluation needs no shuffle."""

    def __init__(self, built: Site | None) -> None:
        self.built = built
        self._open: ShuffledEpoch | None = None
        self._previous: tuple[object, ...] = ()
        self._dataset: Callable[[], object] | None = None
        self.record: dict[str, Any] = {}

    def begin(self, sampler: Any, lane: Epoch) -> None:
        if self._dataset and self._dataset() is None:  # other data now has its address
            self._previous = ()
        with contextlib.suppress(TypeError):  # a list
            self._dataset = weakref.ref(sampler.dataset)
        # A new optimizer, as in cross-validation, may well start from the same order.
        order = sampler.epoch, sampler.seed, sampler.rank, sampler.total_size, optimizers.newest()
        self._open = ShuffledEpoch(
            lane, current_session().progress.steps, site_of(sys._getframe()), sampler.epoch, order
        )

    def close(self) -> bool:
        """Whether the epoch that has ended repeated the one before."""
        epoch, self._open = self._open, None
        if epoch is None or not epoch.was_trained_on():
            return False
        previous, self._previous = self._previous, epoch.order
        if previous != epoch.order:
            return False
        self.record = self.record or {
            "built": frame_at(self.built),
            "loop": frame_at(epoch.loop),
            "epoch": epoch.number if type(epoch.number) is int else None,
            "step": epoch.step,
            "epochs": 1,
        }
        self.record["epochs"] += 1
        return True


class Dealer:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._built: SideTable[Site | None] = SideTable()
        self._decks: dict[tuple[Site | None, int], Deck] = {}
        self._records: dict[Site | None, dict[str, Any]] = {}  # by the sampler's line
        self._sheet: Sheet | None = None
        self._hooked = False

    def constructed(self, args: Args, _: None) -> None:
        self._built.put(args[0], builder_of(args[0]))
        if not self._hooked:
            self._hooked = True
            self._watcher.wrap(DataLoader, "__iter__", after=self._began)
            self._watcher.at_end(self._exiting)

    def _began(self, args: Args, iterator: object) -> None:
        sampler, lane = _shuffler_of(args[0]), Loaders.current().epoch_of(iterator)
        if sampler is None or lane is None or not torch.is_grad_enabled():
            return
        # Not by sampler: a job may build a new one over the same data in each epoch.
        built = self._built.get(sampler)
        key = built, id(sampler.dataset)
        deck = self._decks[key] = self._decks.pop(key, Deck(built))
        if len(self._decks) > MAX_DECKS:
            del self._decks[next(iter(self._decks))]
        self._close(deck)
        deck.begin(sampler, lane)

    def _exiting(self) -> None:
        for deck in self._decks.values():
            self._close(deck)

    def _close(self, deck: Deck) -> None:
        if deck.close():
            self._sheet = self._sheet or Sheet("shuffles")
            self._records[deck.built] = deck.record
            self._sheet.write(list(self._records.values()))


def _shuffler_of(loader: Any) -> Any:
    held: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(held).__module__ in KEEP_ORDER:
        held = vars(held).get("batch_sampler", vars(held).get("sampler"))
    is_stock = getattr(type(held), "__iter__", None) is DistributedSampler.__iter__
    return held if is_stock and held.shuffle else None


def install(watcher: Watcher) -> None:
    watcher.wrap(DistributedSampler, "__init__", after=Dealer(watcher).constructed)
