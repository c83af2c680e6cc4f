"""The job's DataLoaders, including those that its first steps never read."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from ...core import integration
from ...core.batch_fields import Path
from ...core.loader_state import LoaderState
from ...core.own_code import Site, builder_of
from ...introspect import source
from .call_site import Usage
from .field_limits import FieldLimit

MAX_LOADERS = 32  # each keeps its dataset alive


class CheckedLoader:
    """One dataset, as one loader delivers it."""

    def __init__(self, loader: Any, built: Site | None) -> None:
        self.data_loader = loader
        self.built = built
        self.fetched_at: Site | None = None
        self.delivered = 0  # batches
        self.trained = False
        self.layout: dict[Path, tuple[torch.dtype, int]] = {}  # what its limits were learnt on
        self.limits: list[FieldLimit] = []
        self.batch_norm: Usage | None = None  # one that gets one value from each sample

    def state(self) -> LoaderState:
        return LoaderState(self.data_loader, self.built)


class CheckedLoaders:
    def __init__(self) -> None:
        self._all: list[CheckedLoader] = []

    def built(self, loader: Any) -> None:
        if not any(_reads_the_same(each.data_loader, loader) for each in self._all):
            self._add(CheckedLoader(loader, builder_of(loader)))

    def started(self, loader: Any) -> CheckedLoader:
        """Frameworks build a loader again, and the copy that they read is the one that counts."""
        alike = [each for each in self._all if _reads_the_same(each.data_loader, loader)]
        same = (e for e in alike if not e.delivered or _batches_alike(e.data_loader, loader))
        if (found := next(same, None)) is None:
            return self._add(CheckedLoader(loader, builder_of(loader)))
        found.data_loader = loader
        return found

    def _add(self, new: CheckedLoader) -> CheckedLoader:
        if len(self._all) >= MAX_LOADERS:
            self._all.remove(min(self._all, key=lambda each: each.trained))
        self._all.append(new)
        return new

    def distinct(self) -> list[CheckedLoader]:
        """A dataset that was trained on is read once, the way it was trained on."""
        kept: list[CheckedLoader] = []
        for each in sorted(self._all, key=lambda each: not each.trained):
            if not any(_reads_the_same(other.data_loader, each.data_loader) for other in kept):
                kept.append(each)
        return kept


def build_evaluation_loaders() -> None:
    """A framework may build them only when it first evaluates."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for each in integration.active():
            each.build_late_loaders(frame)


def _data_of(loader: Any) -> Any:
    dataset = loader.dataset
    is_wrapper = integration.ask(lambda each: type(dataset).__module__ == each.loader_module)
    return dataset.dataset if is_wrapper else dataset


def _reads_the_same(one: Any, other: Any) -> bool:
    """Samplers that choose among the samples make two loaders over one dataset differ."""
    if _data_of(one) is not _data_of(other):
        return False
    ours, theirs = (source.stored(samplers_of(each)[-1]).get("indices") for each in (one, other))
    return ours is theirs


def _batches_alike(one: Any, other: Any) -> bool:
    return bool(one.batch_size == other.batch_size and one.drop_last == other.drop_last)


def samplers_of(loader: Any) -> list[Any]:
    """From the one that makes the batches inwards, as far as they are torch's or a framework's."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while type(chain[-1]).__module__ in integration.sampler_modules():
        held = source.stored(chain[-1])
        if (inner := held.get("batch_sampler", held.get("sampler"))) is None:
            break
        chain.append(inner)
    return chain
