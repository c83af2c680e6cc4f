"""Traces refused values back to their rows and samples, and counts how many more there are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ..core.batch_fields import field_name, fields_of
from ..core.loader_state import LoaderState
from ..core.recent_batches import Field, RecentBatches
from ..introspect import datasets, source
from ..introspect.tensors import true_rows
from . import Record, carriers, guarded_child
from .carriers import Carrier
from .out_of_range import Breach
from .stack import Stack

SURVEY_SAMPLES, SURVEY_SECONDS = 10_000, 3.0
MAX_DISTINCT = 64  # of one sample's values
MAX_RECENT_ROWS = 256  # of each batch
_PADDING_COLLATORS = {
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
}


class Reading(NamedTuple):
    """One sample's values in the field in question."""

    low: float
    high: float
    distinct: list[float]
    offends: bool


def trace(breach: Breach, stack: Stack, may_reload: bool) -> tuple[Record, Record]:
    """What to add to the scene, and what to add to its breach."""
    if carrier := carriers.find(breach, stack):
        return in_batch(carrier, may_reload)
    if breach.kind != "position" and (table := carriers.table_behind(breach, stack)):
        return _in_table(breach, *table)
    return {}, {}


def _in_table(breach: Breach, name: str, table: torch.Tensor) -> tuple[Record, Record]:
    counted = torch.unique(table[breach.counted(table) & table.isfinite()]).tolist() or [0]
    rows = true_rows(breach.offending(table))
    seen = {"samples": len(table), "low": counted[0], "high": counted[-1], "whole_dataset": True}
    return {"guilty": rows[: datasets.MAX_LISTED]}, {
        "table": name,
        "seen": {**seen, "distinct": len(counted), "bad_samples": len(rows)},
    }


def in_batch(carrier: Carrier, may_reload: bool) -> tuple[Record, Record]:
    delivery, field = carrier.delivery, carrier.field
    feed = delivery.loader
    indices = datasets.indices_of(feed, delivery.indices)
    rows = _offending_rows(carrier)
    readings = _reload(carrier, indices) if may_reload else {}
    again = {n: reading for (part, n), reading in readings.items() if part == "batch"}
    survey = {n: reading for (part, n), reading in readings.items() if part == "survey" and reading}
    reloaded = [indices[n] for n, reading in again.items() if reading and reading.offends]
    # Where the samples load clean, the bad values were made later, or by chance.
    made_later = len(again) == len(indices) > 0 and not reloaded
    in_order = feed.keeps_order or (not again and _only_pads(feed))
    certain = in_order and rows is not None and field.shape[:1] == (len(indices),)
    guilty = [indices[row] for row in rows or ()] if certain and not made_later else reloaded
    others = []
    if survey and not made_later:
        seen = _tally(list(survey.values()), whole=len(survey) == datasets.length(feed))
        if not feed.iterable:
            others = [n for n in sorted(survey) if survey[n].offends and n not in guilty]
    else:
        seen = _tally(list(_recent(carrier)), whole=False)
    first = next(iter([*guilty, *others]), None)
    scene = {
        "batch": datasets.batch_record(delivery, first),
        "guilty": _streamed(carrier, rows)
        if feed.iterable
        else datasets.sample_ids(feed, guilty, beside=first),
    }
    return scene, {
        "field": field_name(field.path),
        "column": carrier.column,
        "shift": carrier.shift,
        "seen": seen,
        "others": datasets.sample_ids(feed, others, beside=first),
        "loads_clean": made_later,
    }


def _only_pads(feed: LoaderState) -> bool:
    """Whether the collate function is one of transformers' that keep each row and its values."""
    collate = (feed.source() or (None, None))[1]
    collate = source.stored(collate).get("data_collator", collate)  # Trainer wraps it
    known = collate if type(collate) is FunctionType else type(collate)
    return known.__module__.startswith("transformers.") and known.__name__ in _PADDING_COLLATORS


def _offending_rows(carrier: Carrier) -> list[int] | None:
    breach, tensor = carrier.breach, carrier.field.tensor
    if tensor is None or not tensor.dim():
        return None
    if breach.kind != "position":
        return true_rows(breach.offending(carrier.operand_in(tensor)))
    if (mask := _attention_mask(carrier.delivery.fields)) is not None:
        return true_rows(mask.sum(-1) > breach.limit - breach.first_position)
    if breach.operand.shape == tensor.shape and breach.first_position:
        return true_rows(breach.operand >= breach.limit)
    return None  # all rows have one length, and nothing says how much of it is padding


def _attention_mask(fields: list[Field]) -> torch.Tensor | None:
    masks = (field.tensor for field in fields if field.path[-1:] == ("attention_mask",))
    return next((mask for mask in masks if mask is not None and mask.dim() == 2), None)


def _streamed(carrier: Carrier, rows: list[int] | None) -> list[Any]:
    delivery = carrier.delivery
    feed, keys = delivery.loader, delivery.keys
    if rows is None or (feed.batched and not feed.keeps_order):
        return []
    if keys and carrier.field.shape[:1] == (len(keys),):
        return [keys[row] for row in rows]
    return datasets.positions(feed, delivery.worker, delivery.number, rows) if feed.batched else []


def _read(carrier: Carrier, values: torch.Tensor, mask: Any = None) -> Reading | None:
    breach = carrier.breach
    if breach.kind == "position":
        length = _length(carrier, values) if mask is None else int(torch.as_tensor(mask).sum())
        return Reading(length, length, [length], length > breach.limit - breach.first_position)
    values = carrier.operand_in(values)
    offends = bool(breach.offending(values).any())
    distinct = torch.unique(values[breach.counted(values) & values.isfinite()]).tolist()
    if not distinct:
        return Reading(0, 0, [], True) if offends else None
    return Reading(distinct[0], distinct[-1], distinct[:MAX_DISTINCT], offends)


def _length(carrier: Carrier, values: torch.Tensor) -> int:
    """Of one sample, alone or as a batch of one. Its later axes hold features, not positions."""
    axes = 2 if values.dim() == len(carrier.field.shape) else 1
    return max(values.shape[:axes], default=0)


def _recent(carrier: Carrier) -> Iterator[Reading]:
    for delivery in (
        RecentBatches.current().newest_first() if carrier.breach.kind != "position" else ()
    ):
        for field in delivery.fields if delivery.loader is carrier.delivery.loader else ():
            if field.path == carrier.field.path and (tensor := field.tensor) is not None:
                rows = tensor[:MAX_RECENT_ROWS] if tensor.dim() else [tensor]
                yield from filter(None, (_read(carrier, row) for row in rows))


def _reload(carrier: Carrier, indices: list[Any]) -> dict[tuple[str, int], Reading | None]:
    """The failing batch's samples, then others from all over the dataset."""
    feed, path = carrier.delivery.loader, carrier.field.path
    held = feed.source()
    # Reading any other stream again might consume what it reads.
    rereadable = held and type(held[0]).__module__.startswith("webdataset.") and feed.batched
    if held is None or not guarded_child.available() or (feed.iterable and not rereadable):
        return {}
    dataset, collate = held

    def read(sample: Any) -> Reading | None:
        fields = dict(fields_of(sample))
        # A collator may add values of its own, such as random tokens. Skip it where it is possible.
        by_name = bool(path) and isinstance(path[-1], str)
        if path not in fields or not (feed.keeps_order or by_name):
            fields = dict(fields_of(collate([sample] if feed.batched else sample)))
        values = torch.as_tensor(fields[path])
        return _read(carrier, values, fields.get((*path[:-1], "attention_mask")))

    def work() -> Iterator[Any]:
        for number, index in enumerate(indices):
            yield "batch", number, read(datasets.load(dataset, index))
        if feed.iterable:
            for number, sample in enumerate(itertools.islice(dataset, SURVEY_SAMPLES)):
                yield "survey", number, read(sample)
        for index in datasets.spread(feed, SURVEY_SAMPLES):
            yield "survey", index, read(datasets.load(dataset, index))

    answers = guarded_child.in_child(work, SURVEY_SECONDS).answers
    return {(part, number): reading and Reading(*reading) for part, number, reading in answers}


def _tally(readings: list[Reading], whole: bool) -> Record | None:
    numbered = [reading for reading in readings if reading.distinct]
    if not numbered:
        return None
    return {
        "samples": len(readings),
        "low": min(reading.low for reading in numbered),
        "high": max(reading.high for reading in numbered),
        "distinct": len({number for reading in numbered for number in reading.distinct}),
        "bad_samples": sum(reading.offends for reading in readings),
        "whole_dataset": whole,
    }
