"""Finds what in a batch explains a non-finite loss: such a value, or only ignored labels."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...core.batch_fields import field_name
from ...core.device_values import are_finite
from ...core.recent_batches import BatchRecord, Field, RecentBatches, was_changed
from ...introspect import datasets
from ...introspect.tensors import plain, true_rows
from ...schema.error_context import SampleId
from ...schema.numerics import BadInput, NonFinite

IGNORED_LABEL = -100


def with_suspect_batch(fact: NonFinite, batches: list[BatchRecord]) -> NonFinite:
    """Add the batch that explains the fault, or else the step's only batch."""
    for batch in batches:
        for field in batch.fields:
            if (found := bad_input(batch, field)) and not _is_often_non_finite(batch, field):
                return replace(fact, batch=datasets.batch_record(batch), bad_input=found)
            if _is_all_ignored(field.tensor):
                name = field_name(field.path)
                return replace(fact, batch=datasets.batch_record(batch), all_ignored=name)
    return replace(fact, batch=datasets.batch_record(batches[0])) if len(batches) == 1 else fact


def bad_input(batch: BatchRecord, field: Field) -> BadInput | None:
    tensor = field.tensor
    if tensor is None or not tensor.is_floating_point() or are_finite([tensor.detach()]):
        return None
    bad = ~tensor.isfinite()
    rows = true_rows(bad)
    return BadInput(
        field=field_name(field.path),
        value=str(plain(tensor[bad][0].item())),
        samples=tuple(samples_in_rows(batch, rows, field.shape[0] if field.shape else 0)),
        rows=tuple(rows),
        of_rows=field.shape[0] if field.shape else 1,
        changed=was_changed(tensor),
    )


def _is_often_non_finite(batch: BatchRecord, field: Field) -> bool:
    """Missing values that the model masks, and -inf masks, are in the earlier batches too."""
    recent = RecentBatches.current().newest_first()
    earlier = (b for b in recent if b.loader is batch.loader and b.number < batch.number)
    tensors = (other.tensor for b in earlier for other in b.fields if other.path == field.path)
    return any(tensor is not None and not are_finite([tensor]) for tensor in tensors)


def _is_all_ignored(labels: torch.Tensor | None) -> bool:
    if labels is None or labels.dtype != torch.int64 or not labels.numel():
        return False
    return bool((labels == IGNORED_LABEL).all())


def samples_in_rows(batch: BatchRecord, rows: list[int], row_count: int) -> list[SampleId]:
    """Return the samples in these rows, or none unless it is certain which each row holds."""
    loader = batch.loader
    if batch.keys and len(batch.keys) == row_count:
        return [batch.keys[row] for row in rows]
    indices = datasets.indices_of(loader, batch.indices)
    if not loader.batched:
        return datasets.sample_ids(loader, indices)
    if loader.keeps_order and loader.iterable:
        return datasets.positions(loader, batch.worker, batch.number, rows)
    if loader.keeps_order and len(indices) == row_count:
        return datasets.sample_ids(loader, [indices[row] for row in rows])
    return []
