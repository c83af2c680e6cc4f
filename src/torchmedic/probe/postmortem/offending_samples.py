"""Traces refused values back to their rows and samples, and counts how many more there are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..core import integration
from ..core.batch_fields import field_name, fields_of
from ..core.loader_state import LoaderState
from ..core.recent_batches import Field, RecentBatches
from ..introspect import datasets
from ..introspect.limits import Limit
from ..introspect.tensors import true_rows
from ..schema.error_context import ErrorContext, FieldStats, OutOfRange, SampleId
from . import field_matching, guarded_child
from .field_matching import FieldMatch
from .out_of_range import Violation
from .stack import Stack

SURVEY_SAMPLES, SURVEY_SECONDS = 10_000, 3.0
MAX_DISTINCT = 64  # of one sample's values
MAX_RECENT_ROWS = 256  # of each batch


class SampleValues(NamedTuple):
    """One sample's values in the field in question."""

    low: float
    high: float
    distinct: list[float]
    offends: bool


def trace(
    violation: Violation, described: OutOfRange, stack: Stack, may_reload: bool
) -> ErrorContext | None:
    """The batch, the bad samples, and `described` with what they add to it."""
    if match := field_matching.find(violation, stack):
        return in_batch(match, described, may_reload)
    if described.kind != "position" and (table := field_matching.table_behind(violation, stack)):
        return _in_table(violation.limit, described, *table)
    return None


def _in_table(limit: Limit, described: OutOfRange, name: str, table: torch.Tensor) -> ErrorContext:
    distinct = torch.unique(limit.counted(table)).tolist() or [0]
    rows = true_rows(limit.offending(table))
    stats = FieldStats(
        samples=len(table),
        low=distinct[0],
        high=distinct[-1],
        distinct=len(distinct),
        bad_samples=len(rows),
        whole_dataset=True,
    )
    described = replace(described, table=name, seen=stats)
    return ErrorContext(out_of_range=described, bad_samples=tuple(rows[: datasets.MAX_LISTED]))


def in_batch(match: FieldMatch, described: OutOfRange, may_reload: bool) -> ErrorContext:
    batch, field, loader = match.batch, match.field, match.batch.loader
    indices = datasets.indices_of(loader, batch.indices)
    rows = _offending_rows(match)
    samples = _reload(match, indices) if may_reload else {}
    again = {n: sample for (part, n), sample in samples.items() if part == "batch"}
    survey = {n: sample for (part, n), sample in samples.items() if part == "survey" and sample}
    reloaded = [indices[n] for n, sample in again.items() if sample and sample.offends]
    # Where the samples load clean, the bad values were made later, or by chance.
    made_later = len(again) == len(indices) > 0 and not reloaded
    in_order = loader.keeps_order or (not again and _only_pads(loader))
    certain = in_order and rows is not None and field.shape[:1] == (len(indices),)
    confirmed = [indices[row] for row in rows or ()] if certain and not made_later else reloaded
    others = []
    if survey and not made_later:
        seen = _stats(list(survey.values()), whole=len(survey) == datasets.length(loader))
        if not loader.iterable:
            others = [n for n in sorted(survey) if survey[n].offends and n not in confirmed]
    else:
        seen = _stats(list(_recent_samples(match)), whole=False)
    first = next(iter([*confirmed, *others]), None)
    described = replace(
        described,
        field=field_name(field.path),
        column=match.column,
        shift=match.shift,
        seen=seen,
        others=tuple(datasets.sample_ids(loader, others, beside=first)),
        loads_clean=made_later,
    )
    if loader.iterable:
        ids = _stream_ids(match, rows)
    else:
        ids = datasets.sample_ids(loader, confirmed, beside=first)
    record = datasets.batch_record(batch, first)
    return ErrorContext(batch=record, out_of_range=described, bad_samples=tuple(ids))


def _only_pads(loader: LoaderState) -> bool:
    """Whether the collate function is known to keep each row and its values."""
    collate = (loader.source() or (None, None))[1]
    return bool(integration.ask(lambda each: each.only_pads(collate)))


def _offending_rows(match: FieldMatch) -> list[int] | None:
    limit, operand, tensor = match.violation.limit, match.violation.operand, match.field.tensor
    if tensor is None or not tensor.dim():
        return None
    if limit.kind != "position":
        return true_rows(limit.offending(match.operand_in(tensor)))
    if (mask := _attention_mask(match.batch.fields)) is not None:
        return true_rows(mask.sum(-1) > limit.max_length)
    if operand.shape == tensor.shape and limit.first_position:
        return true_rows(operand >= limit.size)
    return None  # all rows have one length, and nothing says how much of it is padding


def _attention_mask(fields: list[Field]) -> torch.Tensor | None:
    masks = (field.tensor for field in fields if field.path[-1:] == ("attention_mask",))
    return next((mask for mask in masks if mask is not None and mask.dim() == 2), None)


def _stream_ids(match: FieldMatch, rows: list[int] | None) -> list[SampleId]:
    batch, loader, keys = match.batch, match.batch.loader, match.batch.keys
    if rows is None or (loader.batched and not loader.keeps_order):
        return []
    if keys and match.field.shape[:1] == (len(keys),):
        return [keys[row] for row in rows]
    return datasets.positions(loader, batch.worker, batch.number, rows) if loader.batched else []


def _read(match: FieldMatch, values: torch.Tensor, mask: Any = None) -> SampleValues | None:
    limit = match.violation.limit
    if limit.kind == "position":
        length = _length(match, values) if mask is None else int(torch.as_tensor(mask).sum())
        return SampleValues(length, length, [length], length > limit.max_length)
    values = match.operand_in(values)
    offends = bool(limit.offending(values).any())
    distinct = torch.unique(limit.counted(values)).tolist()
    if not distinct:
        return SampleValues(0, 0, [], True) if offends else None
    return SampleValues(distinct[0], distinct[-1], distinct[:MAX_DISTINCT], offends)


def _length(match: FieldMatch, values: torch.Tensor) -> int:
    """The length of one sample, alone or as a batch of one. Its later axes hold features."""
    axes = 2 if values.dim() == len(match.field.shape) else 1
    return max(values.shape[:axes], default=0)


def _recent_samples(match: FieldMatch) -> Iterator[SampleValues]:
    is_length = match.violation.limit.kind == "position"  # a padded batch does not show those
    for batch in () if is_length else RecentBatches.current().newest_first():
        for field in batch.fields if batch.loader is match.batch.loader else ():
            if field.path == match.field.path and (tensor := field.tensor) is not None:
                rows = tensor[:MAX_RECENT_ROWS] if tensor.dim() else [tensor]
                yield from filter(None, (_read(match, row) for row in rows))


def _reload(match: FieldMatch, indices: list[Any]) -> dict[tuple[str, int], SampleValues | None]:
    """The failing batch's samples, then others from all over the dataset."""
    loader, path = match.batch.loader, match.field.path
    held = loader.source()
    rereadable = held and integration.ask(lambda it: it.can_reread(held[0])) and loader.batched
    if held is None or not guarded_child.is_available() or (loader.iterable and not rereadable):
        return {}
    dataset, collate = held

    def read(sample: Any) -> SampleValues | None:
        fields = dict(fields_of(sample))
        # A collator may add values of its own, such as random tokens. Skip it where it is possible.
        by_name = bool(path) and isinstance(path[-1], str)
        if path not in fields or not (loader.keeps_order or by_name):
            fields = dict(fields_of(collate([sample] if loader.batched else sample)))
        values = torch.as_tensor(fields[path])
        return _read(match, values, fields.get((*path[:-1], "attention_mask")))

    def work() -> Iterator[Any]:
        for number, index in enumerate(indices):
            yield "batch", number, read(datasets.load(dataset, index))
        if loader.iterable:
            for number, sample in enumerate(itertools.islice(dataset, SURVEY_SAMPLES)):
                yield "survey", number, read(sample)
        for index in datasets.spread(loader, SURVEY_SAMPLES):
            yield "survey", index, read(datasets.load(dataset, index))

    answers = guarded_child.in_child(work, SURVEY_SECONDS).answers
    return {(part, number): sample and SampleValues(*sample) for part, number, sample in answers}


def _stats(samples: list[SampleValues], whole: bool) -> FieldStats | None:
    numbered = [sample for sample in samples if sample.distinct]
    if not numbered:
        return None
    return FieldStats(
        samples=len(samples),
        low=min(sample.low for sample in numbered),
        high=max(sample.high for sample in numbered),
        distinct=len({number for sample in numbered for number in sample.distinct}),
        bad_samples=sum(sample.offends for sample in samples),
        whole_dataset=whole,
    )
