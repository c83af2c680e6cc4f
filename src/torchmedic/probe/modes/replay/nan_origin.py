"""Finds where a traced step's non-finite value came from: an operation, a sample or a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...core import rng
from ...core.batch_fields import Path, fields_of
from ...core.recent_batches import BatchRecord
from ...introspect import datasets
from ...schema.error_context import SampleId
from ...schema.numerics import NanOrigin, Repro
from ...watchers.numerics.bad_inputs import bad_input, samples_in_rows
from . import descriptions, repro, saved_batches
from .bad_rows import find_bad_rows
from .tape import Override, is_dense, storage_of
from .tracer import BadResult, NanTracer, worst_value

Traced = tuple[NanOrigin | None, Repro | None]


@dataclass
class TracedStep:
    tracer: NanTracer
    batches: Sequence[tuple[BatchRecord, Any]]  # each with its data
    initial_weights: list[Override]  # those that the relaunch began with
    rng_state: rng.State  # when tracing began
    node_gradients: dict[int, Any] = field(default_factory=dict)  # given to each autograd node


def trace_back(step: TracedStep, tensors: list[torch.Tensor]) -> Traced:
    """Find the earliest origin of these non-finite tensors that the tracer has seen."""
    found = filter(None, map(step.tracer.origin, tensors))
    bad = min(found, key=lambda each: (bool(each.bad_inputs), each.entry), default=None)
    if bad is None:
        return None, None
    if bad.bad_inputs:
        return _from_input(step, bad)
    origin, case = descriptions.nan_origin(step.tracer, bad, step.node_gradients)
    if used := _batch_before(step, bad):
        (batch, data, dense), initial = used, step.initial_weights
        rows, of_sample = find_bad_rows(step.tracer, bad, dense, initial, step.rng_state)
        origin = replace(
            origin,
            rows=tuple(rows),
            bad_samples=_samples_in(batch, data, rows) if of_sample else (),
            needs_these_weights=bool(rows) and not of_sample,
            batch=datasets.batch_record(batch),
        )
    return origin, repro.write(case)


def _batch_before(
    step: TracedStep, bad: BadResult
) -> tuple[BatchRecord, Any, list[torch.Tensor]] | None:
    """Return the last batch that was read before this result, with its data and its tensors."""
    entries = step.tracer.tape.entries[: bad.entry + 1]
    read = {view.storage for entry in entries for view in entry.reads()}
    for batch, data in reversed(step.batches):
        tensors = [item for _, item in fields_of(data) if is_dense(item)]
        if any(storage_of(tensor) in read for tensor in tensors):
            return batch, data, tensors
    return None


def _samples_in(batch: BatchRecord, data: Any, rows: list[int]) -> tuple[SampleId, ...]:
    """A collate function of the user's may sort the rows, so match them to the samples' values."""
    loader = batch.loader
    tensors = {path: item for path, item in fields_of(data) if is_dense(item) and item.dim()}
    if samples := samples_in_rows(batch, rows, len(next(iter(tensors.values()), ()))):
        return tuple(samples)
    indices = datasets.indices_of(loader, batch.indices)
    matching = []
    for index in indices if loader.batched and loader.source() else ():
        alone = dict(fields_of(saved_batches.load(loader, [index])))
        if any(_row_is_sample(tensors, row, alone) for row in rows):
            matching.append(index)
    return tuple(datasets.sample_ids(loader, matching)) if len(matching) == len(rows) else ()


def _row_is_sample(batch: dict[Path, torch.Tensor], row: int, alone: dict[Path, Any]) -> bool:
    """`alone` is a batch of one sample. The row may have padding after it."""
    for path, tensor in batch.items():
        sample: Any = alone.get(path)
        if not is_dense(sample) or sample.dim() != tensor.dim() or row >= len(tensor):
            return False
        part = tensor[row][tuple(slice(size) for size in sample.shape[1:])]
        if not torch.equal(part.nan_to_num(), sample[0].nan_to_num()):
            return False
    return True


def _from_input(step: TracedStep, bad: BadResult) -> Traced:
    """The step was handed the bad value: in its batch, in a weight, or by another rank."""
    reader = descriptions.operation_at(step.tracer, bad.entry)
    origin = NanOrigin(phase="outside", value="nan" if bad.has_nan else "inf", operation=reader)
    storages = {storage_of(tensor) for tensor in bad.bad_inputs}
    for batch, data in step.batches:
        for path, item in fields_of(data):
            if is_dense(item) and storage_of(item) in storages:
                return _from_batch(batch, data, path, origin)
    name = descriptions.weight_name(bad.bad_inputs)
    return replace(origin, phase="weights", holder=name) if name else origin, None


def _from_batch(batch: BatchRecord, data: Any, path: Path, origin: NanOrigin) -> Traced:
    """Load the batch again under a tracer, to see whether the dataset's code makes the value."""
    loader = batch.loader
    whole = BatchRecord(loader, batch.indices, batch.number)  # `batch` may have let its data go
    whole.take_apart(data)
    found = bad_input(batch, next(each for each in whole.fields if each.path == path))
    name, rows = (found.field, found.rows) if found else ("", ())
    samples, described = _samples_in(batch, data, list(rows)), datasets.batch_record(batch)
    origin, case = replace(origin, phase="batch"), None
    if saved_batches.can_load(loader, batch.indices):
        with NanTracer(inputs_may_be_masks=False) as tracer:
            loaded: Any = dict(fields_of(saved_batches.load(loader, batch.indices))).get(path)
        if worst_value(loaded) and (bad := tracer.origin(loaded)) and not bad.bad_inputs:
            origin, case = descriptions.nan_origin(tracer, bad, {})
            origin = replace(origin, phase="dataset")
    origin = replace(origin, holder=name, rows=rows, bad_samples=samples, batch=described)
    return origin, repro.write(case)
