"""Makes the failing batch again, from the capsule or from its indices."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any, NamedTuple

import torch

from ...core.batch_fields import Path, fields_of
from ...core.loader_state import LoaderState


class Fed(NamedTuple):
    data: Any
    # saved: the capsule's values. same: the loader still makes them. changed: it makes others now.
    # random: it makes others every time, so the saved ones are used. reloaded: none were saved.
    how: str


def can_load(saved: dict[str, Any], feed: LoaderState) -> bool:
    return not feed.iterable and saved["indices"] is not None and feed.source() is not None


def load(feed: LoaderState, indices: Any) -> Any:
    source = feed.source()
    assert source
    dataset, collate = source
    if not feed.batched:
        return collate(dataset[indices])
    if getattr(dataset, "__getitems__", None):
        return collate(dataset.__getitems__(indices))
    return collate([dataset[index] for index in indices])


def choose(saved: dict[str, Any], feed: LoaderState, usual: Any, loaded: Any) -> Fed | None:
    """`usual` is a batch that the loader has just made. `loaded` is this one, made again."""
    leaves = None if saved["leaves"] is None else {tuple(p): item for p, item in saved["leaves"]}
    if loaded is None:
        return Fed(with_fields(usual, leaves), "saved") if leaves and _fits(usual, leaves) else None
    if not leaves:
        return Fed(loaded, "reloaded")
    if _equal(dict(fields_of(loaded)), leaves):
        return Fed(loaded, "same")
    again = dict(fields_of(load(feed, saved["indices"])))
    if _equal(dict(fields_of(loaded)), again) or not _fits(loaded, leaves):
        return Fed(loaded, "changed")
    return Fed(with_fields(loaded, leaves), "random")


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


def with_fields(data: Any, leaves: dict[Path, Any], path: Path = ()) -> Any:
    """A batch of the same make as `data`, with other values."""
    if path in leaves:
        leaf = leaves[path]
        return leaf.to(data.device) if isinstance(data, torch.Tensor) else leaf
    if isinstance(data, (list, tuple)):
        items = [with_fields(item, leaves, (*path, at)) for at, item in enumerate(data)]
        return data._make(items) if hasattr(data, "_make") else type(data)(items)
    made = copy.copy(data)
    table = made if isinstance(made, (dict, UserDict)) else vars(made)
    for key in list(table):
        table[key] = with_fields(table[key], leaves, (*path, key))
    return made
