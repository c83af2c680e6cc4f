"""An optimizer was built, and then a loader gave no batch, so that it took no step."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...core import model_numbers, optimizers
from ...core.loader_state import LoaderState
from ...core.optimizers import OptimizerState
from ...core.own_code import Site, frame_at, site_of
from ...core.session import current_session
from ...core.sheet import Sheet
from ...introspect import datasets
from . import switches
from .census import Census, Record
from .check import MAX_FACTS, Check

ENDLESS_EPOCHS = 200  # `while step < total` around an empty loader never ends


class Empty(NamedTuple):
    known: OptimizerState
    fact: Record


class EmptyLoaders:
    def __init__(self, lines_that_step: set[Site | None]) -> None:
        self._lines_that_step = lines_that_step
        self._found: dict[object, Empty] = {}
        self._sheet = Sheet("empty_loaders")
        self._passes, self._repeats = current_session().progress.passes, 0

    def add(self, optimizer: Any, feed: LoaderState, iterator: Any, resumed: bool) -> None:
        loop = site_of(sys._getframe())
        if (feed.built, loop) in self._found:
            self._repeats += 1
            if self._repeats == ENDLESS_EPOCHS and not current_session().progress.steps:
                self._write(final=True)
                current_session().writer.notify_supervisor()
            return
        if len(self._found) >= MAX_FACTS or _is_evaluation(optimizer):
            return
        batch_sampler = iterator._index_sampler
        fact = {
            "origin": {**Check.origin(optimizer), "step": None},
            "optimizer": Check.describe(optimizer),
            "loader": replace(datasets.loader_record(feed, None), dataset=feed.kind),
            "loop": frame_at(loop),
            "sampled": _length(getattr(batch_sampler, "sampler", None)),
            "resumed": resumed or bool(getattr(batch_sampler, "skip_batches", 0)),
        }
        self._found[feed.built, loop] = Empty(optimizers.state_of(optimizer), fact)
        self._passes = current_session().progress.passes
        self._write(final=False)

    def stepped(self, newest: OptimizerState) -> None:
        """The step belongs to the newest optimizer, or to one that was built along with it."""
        optimizer = newest.reference()
        model = None if optimizer is None or not self._found else model_numbers.model_of(optimizer)
        for key, (known, fact) in list(self._found.items()):
            if known is newest or fact["origin"]["model"] == model:
                del self._found[key]
                self._write(final=False)

    def end(self) -> None:
        if (
            not current_session().progress.steps
            and current_session().progress.passes > self._passes
        ):  # other data was trained on
            self._found.clear()
        self._write(final=True)

    def _write(self, final: bool) -> None:
        self._sheet.write(
            [
                {**fact, "final": final, "others_train": known.built in self._lines_that_step}
                for known, fact in self._found.values()
                if known.inner is None
            ]
        )


def _is_evaluation(optimizer: Any) -> bool:
    held = set(map(id, optimizers.parameters(optimizer)))
    roots = [root for root in Census(held).models_of(held) if root.module is not None]
    # `from_pretrained` returns a model in evaluation mode, and many train it so.
    loaded = any((switched := switches.get(root.module)) and switched.loading for root in roots)
    return bool(roots) and not (loaded or any(root.training for root in roots))


def _length(sampler: Any) -> int | None:
    """Of torch's own samplers only: another's `__len__` may draw random numbers."""
    stock = type(sampler).__module__.startswith(torch.utils.data.__name__)
    return len(sampler) if stock and hasattr(sampler, "__len__") else None
