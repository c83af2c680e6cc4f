"""The job's DataLoaders, including those that its first steps never read."""

from __future__ import annotations

import contextlib
import itertools
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from ...core.batch_fields import Path
from ...core.loader_state import LoaderState
from ...core.own_code import Site, builder_of
from ...introspect import source
from ...postmortem import Record

if TYPE_CHECKING:
    from .limits import Limit

MAX_LOADERS = 32  # each keeps its dataset alive
_numbers = itertools.count()


class Source:
    """One dataset, as one loader delivers it."""

    def __init__(self, loader: Any, built: Site | None) -> None:
        self.number = next(_numbers)
        self.loader = loader
        self.built = built
        self.fetched_at: Site | None = None
        self.delivered = 0  # batches
        self.trained = False
        self.layout: dict[Path, tuple[torch.dtype, int]] = {}  # what its limits were learnt on
        self.limits: list[Limit] = []
        self.norm: Record | None = None  # a BatchNorm that gets one value from each sample

    def feed(self) -> LoaderState:
        return LoaderState(self.loader, self.built)


class Sources:
    def __init__(self) -> None:
        self._all: list[Source] = []

    def built(self, loader: Any) -> None:
        if not any(_reads_the_same(each.loader, loader) for each in self._all):
            self._add(Source(loader, builder_of(loader)))

    def started(self, loader: Any) -> Source:
        """Frameworks build a loader again, and the copy that they read is the one that counts."""
        alike = [each for each in self._all if _reads_the_same(each.loader, loader)]
        same = (each for each in alike if not each.delivered or _batches_alike(each.loader, loader))
        if (found := next(same, None)) is None:
            return self._add(Source(loader, builder_of(loader)))
        found.loader = loader
        return found

    def _add(self, new: Source) -> Source:
        if len(self._all) >= MAX_LOADERS:
            self._all.remove(min(self._all, key=lambda each: each.trained))
        self._all.append(new)
        return new

    def all(self) -> list[Source]:
        """A dataset that was trained on is read once, the way it was trained on."""
        kept: list[Source] = []
        for each in sorted(self._all, key=lambda each: not each.trained):
            if not any(_reads_the_same(other.loader, each.loader) for other in kept):
                kept.append(each)
        return kept


def build_late_ones() -> None:
    """HF Trainer builds its evaluation loaders only when it first evaluates."""
    frame: FrameType | None = sys._getframe()
    while frame and not _runs_trainer(frame):
        frame = frame.f_back
    trainer = frame.f_locals.get("self") if frame else None
    data = source.stored(trainer).get("eval_dataset")
    if trainer is not None and data is not None:
        for name in data if isinstance(data, dict) else [None]:
            with contextlib.suppress(Exception):  # then it is missing from the report's list
                trainer.get_eval_dataloader(name)


def _runs_trainer(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == "transformers.trainer" and frame.f_code.co_name == "train"


def _data_of(loader: Any) -> Any:
    dataset = loader.dataset
    return dataset.dataset if type(dataset).__module__ == "accelerate.data_loader" else dataset


def _reads_the_same(one: Any, other: Any) -> bool:
    """Samplers that choose among the samples make two loaders over one dataset differ."""
    if _data_of(one) is not _data_of(other):
        return False
    ours, theirs = (source.stored(innermost_sampler(each)).get("indices") for each in (one, other))
    return ours is theirs


def _batches_alike(one: Any, other: Any) -> bool:
    return bool(one.batch_size == other.batch_size and one.drop_last == other.drop_last)


def samplers_of(loader: Any) -> list[Any]:
    """From the one that makes the batches inwards, as far as they are torch's or a framework's."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while type(chain[-1]).__module__ in ("torch.utils.data.sampler", "accelerate.data_loader"):
        held = source.stored(chain[-1])
        if (inner := held.get("batch_sampler", held.get("sampler"))) is None:
            break
        chain.append(inner)
    return chain


def innermost_sampler(loader: Any) -> Any:
    return samplers_of(loader)[-1]
