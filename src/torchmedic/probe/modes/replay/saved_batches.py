"""Makes the failing batch again, from the capsule or from its indices."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any, NamedTuple

import torch
from torch.utils.data.dataloader import _DatasetKind

from ...core.batch_fields import Path, fields_of
from ...core.loader_state import LoaderState
from ...postmortem.capsule.saving import SavedBatch
from ...schema.numerics import BatchSource


class RemadeBatch(NamedTuple):
    data: Any
    source: BatchSource


def can_load(loader: LoaderState, indices: Any) -> bool:
    return not loader.iterable and indices is not None and loader.source() is not None


def load(loader: LoaderState, indices: Any) -> Any:
    """Use torch's own fetcher, so that an error is examined as a loader's."""
    dataset, collate = loader.source() or (None, None)
    fetcher = _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, loader.batched, collate, False)
    return fetcher.fetch(indices)


def remake(saved: SavedBatch, loader: LoaderState, usual: Any) -> RemadeBatch | None:
    """`usual` is a batch that the loader has just made, which shows how a batch is nested."""
    leaves = {tuple(path): item for path, item in saved["leaves"] or ()}
    loaded = None
    if can_load(loader, saved["indices"]):
        loader.ordered[None] = saved["indices"]
        loaded = load(loader, saved["indices"])
    if loaded is None:
        fits = leaves and _fits(usual, leaves)
        return RemadeBatch(_with_fields(usual, leaves), "saved") if fits else None
    if not leaves:
        return RemadeBatch(loaded, "reloaded")
    if _equal(dict(fields_of(loaded)), leaves):
        return RemadeBatch(loaded, "same")
    again = dict(fields_of(load(loader, saved["indices"])))
    if _equal(dict(fields_of(loaded)), again) or not _fits(loaded, leaves):
        return RemadeBatch(loaded, "changed")
    return RemadeBatch(_with_fields(loaded, leaves), "random")


def _fits(data: Any, leaves: dict[Path, Any]) -> bool:
    return {path for path, _ in fields_of(data)} == set(leaves)


def _equal(ours: dict[Path, Any], theirs: dict[Path, Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
            return type(one) is type(other) and repr(one) == repr(other)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        one, other = one.cpu(), other.cpu()
        return bool(((one == other) | (one.isnan() & other.isnan())).all())

    return ours.keys() == theirs.keys() and all(same(ours[path], theirs[path]) for path in ours)


def _with_fields(data: Any, leaves: dict[Path, Any], path: Path = ()) -> Any:
    """Return a batch with the containers of `data`, and these values in them."""
    if path in leaves:
        leaf = leaves[path]
        return leaf.to(data.device) if isinstance(data, torch.Tensor) else leaf
    if isinstance(data, (list, tuple)):
        items = [_with_fields(item, leaves, (*path, at)) for at, item in enumerate(data)]
        return data._make(items) if hasattr(data, "_make") else type(data)(items)
    made = copy.copy(data)
    table = made if isinstance(made, (dict, UserDict)) else vars(made)
    for key in list(table):
        table[key] = _with_fields(table[key], leaves, (*path, key))
    return made
