"""Names samples and describes loaders as their user knows them."""

from __future__ import annotations

import ast
import bisect
import inspect
import random
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from ..core.batch_fields import field_name
from ..core.loader_state import LoaderState
from ..core.own_code import frame_at
from ..core.recent_batches import BatchRecord, Field, RecentBatches
from ..schema.base import Value
from ..schema.error_context import Batch, Loader
from . import source
from .dataset_wrappers import wrapped
from .tensors import dtype_name, is_tensor

SampleId = Any  # an index or a key
MAX_LISTED = 64
FEWEST_FOR_USUAL = 2  # earlier batches
MAX_WRAPPERS = 8
_PURE_CALLS = {"len", "__len__", "super", "size", "keys", "int", "min", "max", "sum", "ceil"}


def underlying(dataset: Any, index: Any) -> tuple[Any, Any, str]:
    """The dataset that holds a sample, its index there, and which part of a whole that is."""
    part = ""
    while isinstance(index, Integral) or (is_tensor(index) and index.numel() == 1):
        index = int(index)
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        elif isinstance(dataset, ConcatDataset):
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset, part = dataset.datasets[number], f" (`datasets[{number}]` of a ConcatDataset)"
        elif inner := wrapped(dataset, index):
            dataset, index = inner
        else:
            break
    return dataset, index, part


def sample_ids(feed: LoaderState, indices: list[Any], beside: Any = None) -> list[SampleId]:
    """With `beside`, only those in its part of a ConcatDataset: each part counts from 0."""
    if (held := feed.source()) is None:
        return []  # they may have been a Subset's
    found = [underlying(held[0], index) for index in indices[:MAX_LISTED]]
    if beside is not None:
        home = underlying(held[0], beside)[0]
        found = [each for each in found if each[0] is home]
    return [index if isinstance(index, int) else str(index) for _, index, _ in found]


def load(dataset: Any, index: Any) -> Any:
    """This runs the job's code, so it is for a child process."""
    holder, inner, _ = underlying(dataset, index)
    if getattr(type(holder), "__getitem__", None) is Dataset.__getitem__:
        return holder.__getitems__([inner])[0]
    return dataset[index]


def positions(feed: LoaderState, worker: int | None, batch: int, rows: list[int]) -> list[SampleId]:
    """An iterable dataset's samples, by their places in this epoch's stream."""
    size = feed.batch_size if feed.batched else 1
    if size is None or (feed.workers > 1 and worker is None):
        return []
    numbers = (batch * size + row for row in rows)
    return [f"worker {worker} #{number}" if feed.workers > 1 else number for number in numbers]


def indices_of(feed: LoaderState, ordered: Any) -> list[Any]:
    """One for each sample of a batch."""
    if ordered is None or feed.iterable:
        return []
    if feed.batched:
        return list(ordered) if hasattr(ordered, "__len__") else []
    return [ordered] if isinstance(ordered, (Integral, str)) else []


def length(feed: LoaderState) -> int | None:
    """None where asking for it might change something."""
    held = feed.source()
    return _length(feed) if held and _has_plain_length(held[0]) else None


def _has_plain_length(thing: Any, depth: int = 0) -> bool:
    """Whether each `__len__` of the job's that is involved only reads attributes and computes."""
    method = inspect.getattr_static(type(thing), "__len__", None)
    if not source.defined_at(method):
        return True
    if (defined := source.definition(method)) is None or depth > MAX_WRAPPERS:
        return False
    for node in (node for statement in defined[1].body for node in ast.walk(statement)):
        if isinstance(node, ast.Attribute):
            found = inspect.getattr_static(type(thing), node.attr, None)
            if source.defined_at(found.fget if isinstance(found, property) else None):
                return False
            if not _has_plain_length(source.attribute(thing, node.attr), depth + 1):
                return False
        stores = isinstance(node, (ast.Attribute, ast.Subscript)) and type(node.ctx) is not ast.Load
        calls = isinstance(node, ast.Call) and source.called(node) not in _PURE_CALLS
        if stores or calls or isinstance(node, (ast.Global, ast.Nonlocal)):
            return False
    return True


def _length(feed: LoaderState) -> int | None:
    held = None if feed.iterable else feed.source()
    try:
        return len(held[0]) if held else None
    except Exception:  # with a sampler of its own, a job need never ask for it
        return None


def spread(feed: LoaderState, most: int) -> list[int]:
    """Indices from all over the dataset. This runs the job's code, so it is for a child process."""
    size = _length(feed) or 0
    indices = list(range(size)) if size <= most else [n * size // most for n in range(most)]
    # Datasets are often sorted by class, and time may run out before the end.
    random.Random(0).shuffle(indices)
    return indices


def first_index(feed: LoaderState) -> int | None:
    return 0 if length(feed) else None


def loader_record(feed: LoaderState, index: Any) -> Loader:
    """It names the dataset that holds this index."""
    held = feed.source()
    dataset, _, part = underlying(held[0], index) if held else (None, None, "")
    reader = "__iter__" if feed.iterable else "__getitem__"
    getter = source.defined_at(inspect.getattr_static(type(dataset), reader, None))
    return Loader(
        dataset=type(dataset).__name__ + part if held else "dataset",
        iterable=feed.iterable,
        length=length(feed),
        batch_size=feed.batch_size,
        drop_last=feed.drop_last,
        workers=feed.workers,
        built=frame_at(feed.built),
        getter=frame_at(getter and getter._replace(function=reader)),
    )


def batch_record(delivery: BatchRecord, about: Any = None) -> Batch:
    """`about` is the index whose dataset is named."""
    indices = indices_of(delivery.loader, delivery.indices)
    fields = delivery.fields
    rows = fields[0].shape[0] if fields and fields[0].shape and delivery.loader.batched else None
    about = next(iter(indices), None) if about is None else about
    keys = (delivery.keys or [])[:MAX_LISTED]
    return Batch(
        loader=loader_record(delivery.loader, about),
        number=delivery.number,
        size=len(indices) or rows,
        samples=tuple(keys or sample_ids(delivery.loader, indices, beside=about)),
        fields=tuple(map(_field_record, fields)),
        usual=tuple(map(_field_record, _usual_fields(delivery))),
    )


def _field_record(field: Field) -> Value:
    name, dtype = field_name(field.path), dtype_name(field.dtype)
    return Value(name=name, shape=tuple(field.shape), dtype=dtype)


def _usual_fields(delivery: BatchRecord) -> Iterator[Field]:
    """The fields whose samples had one shape in the batches before, and have another now."""
    recent = RecentBatches.current().newest_first()
    before = recent[recent.index(delivery) + 1 :] if delivery in recent else []
    for field in delivery.fields:
        earlier = [f for each in before for f in each.fields if f.path == field.path]
        shapes = {f.shape[1:] for f in earlier}
        if len(earlier) >= FEWEST_FOR_USUAL and len(shapes) == 1 and field.shape[1:] not in shapes:
            yield earlier[0]
