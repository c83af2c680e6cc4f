"""Examines a traced step that went wrong, and ends the relaunch."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ...core.batch_fields import fields_of
from ...core.recent_batches import BatchRecord
from ...core.session import current_session
from ...introspect import datasets
from ...postmortem import Record
from ...watchers.numerics import alert
from . import feeding, findings, guilt, repro
from .tape import Override, is_dense, storage_of
from .tracer import Event, Tracer, badness

PEER_SECONDS = 10.0


@dataclass
class Step:
    """What the traced step was given."""

    tracer: Tracer
    batches: Sequence[tuple[BatchRecord, Any]]  # each with its data
    initial: list[Override]  # the weights that the relaunch began with
    reseed: Callable[[], None] = lambda: None
    upstream: dict[int, Any] = field(default_factory=dict)


def trace_back(step: Step, bad: list[torch.Tensor]) -> Record:
    """Where the first of these tensors that the tracer can account for went bad."""
    events = [event for tensor in bad if (event := step.tracer.origin(tensor))]
    event = min(events, key=lambda each: (bool(each.given), each.entry), default=None)
    if event is None:
        return {}
    if event.given:
        return _from_before(step, event)
    birth, case = findings.birth(step.tracer, event, step.upstream)
    if used := _batch_before(step, event):
        delivery, data, tensors = used
        rows, of_sample = guilt.guilty_rows(step.tracer, event, tensors, step.initial, step.reseed)
        named = _samples_in(delivery, data, rows) if of_sample else []
        birth.update(rows=rows, guilty=named, batch=datasets.batch_record(delivery))
        birth["needs_these_weights"] = bool(rows) and not of_sample
    return {"birth": birth, "repro": offer(case)}


def _batch_before(step: Step, event: Event) -> tuple[BatchRecord, Any, list[torch.Tensor]] | None:
    """The last batch that was read before the event."""
    entries = step.tracer.tape.entries[: event.entry + 1]
    read = {view.storage for entry in entries for view in entry.reads()}
    for delivery, data in reversed(step.batches):
        tensors = [item for _, item in fields_of(data) if is_dense(item)]
        if any(storage_of(tensor) in read for tensor in tensors):
            return delivery, data, tensors
    return None


def offer(case: repro.Case | None) -> Record | None:
    name = f"repro-{current_session().progress.rank() or 0}"
    folder = os.path.join(os.path.dirname(current_session().writer.folder), name)
    os.makedirs(folder, 0o700, exist_ok=True)
    written = case and repro.write(folder, case)
    return {**written, "folder": name} if written else None


def _samples_in(delivery: BatchRecord, data: Any, rows: list[int]) -> list[Any]:
    """A collate function of the user's may sort the rows, so match them to the samples' values."""
    feed = delivery.loader
    tensors = {path: item for path, item in fields_of(data) if is_dense(item) and item.dim()}
    if named := alert.named_rows(delivery, rows, len(next(iter(tensors.values()), ()))):
        return named
    indices = datasets.indices_of(feed, delivery.indices)
    guilty = []
    for index in indices if feed.batched and feed.source() else ():
        alone = dict(fields_of(feeding.load(feed, [index])))
        if any(_holds(tensors, row, alone) for row in rows):
            guilty.append(index)
    return datasets.sample_ids(feed, guilty) if len(guilty) == len(rows) else []


def _holds(batch: dict[Any, torch.Tensor], row: int, alone: dict[Any, Any]) -> bool:
    """Whether a row is this sample, with or without padding after it."""
    for path, tensor in batch.items():
        sample = alone.get(path)
        if (
            sample is None
            or not is_dense(sample)
            or sample.dim() != tensor.dim()
            or row >= len(tensor)
        ):
            return False
        part = tensor[row][tuple(slice(size) for size in sample.shape[1:])]
        if not torch.equal(part.nan_to_num(), sample[0].nan_to_num()):
            return False
    return True


def _from_before(step: Step, event: Event) -> Record:
    """The step was handed the bad value: in its batch, in a weight, or by another rank."""
    reader = findings.operation_at(step.tracer, event.entry)
    birth: Record = {"operation": reader, "value": "nan" if event.has_nan else "inf"}
    storages = {storage_of(tensor) for tensor in event.given}
    for delivery, data in step.batches:
        for path, item in fields_of(data):
            if is_dense(item) and storage_of(item) in storages:
                return _from_batch(delivery, data, path, birth)
    if name := findings.given_tensor(event):
        return {"birth": {**birth, "phase": "weights", "holder": name}}
    return {"birth": {**birth, "phase": "outside"}}


def _from_batch(delivery: BatchRecord, data: Any, path: Any, birth: Record) -> Record:
    fresh = BatchRecord(delivery.loader, delivery.indices, delivery.number)
    fresh.take_apart(data)
    spoiled = next(field for field in fresh.fields if field.path == path)
    found = (alert.bad_input(delivery, spoiled, even_if_usual=True) or {}).get("bad_input", {})
    birth.update(
        phase="batch", holder=found.get("field", ""), batch=datasets.batch_record(delivery)
    )
    birth.update(
        rows=found.get("rows", []), guilty=_samples_in(delivery, data, found.get("rows", []))
    )
    feed = delivery.loader
    if feed.iterable or delivery.indices is None or feed.source() is None:
        return {"birth": birth}
    with Tracer(given_masks=False) as tracer:
        loaded = dict(fields_of(feeding.load(feed, delivery.indices))).get(path)
    event = tracer.origin(loaded) if loaded is not None and badness(loaded) else None
    if event is None or event.given:
        return {"birth": birth}
    inside, case = findings.birth(tracer, event, {})
    return {"birth": {**birth, **inside, "phase": "dataset"}, "repro": offer(case)}


def leave(trace: Record) -> NoReturn:
    """Exit at once: whatever the script does next, such as saving, is no part of the replay."""
    save(trace)
    deadline = time.monotonic() + PEER_SECONDS
    while time.monotonic() < deadline:  # a peer may still be in the last collective
        if (
            sum(
                name.endswith(".trace.json") for name in os.listdir(current_session().writer.folder)
            )
            >= current_session().progress.world()
        ):
            break
        time.sleep(0.01)
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch would raise for its workers
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def save(trace: Record) -> None:
    current_session().progress.save()
    current_session().writer.save(
        "trace.json",
        {
            "rank": current_session().progress.rank(),
            "step": current_session().progress.steps,
            "trace": trace,
        },
    )
