"""Records a non-finite value, with all that is known of it without a replay."""

from __future__ import annotations

import sys
from time import perf_counter
from typing import Any

import torch

from ...core import device_values, optimizers
from ...core.backward_passes import BackwardPass, BackwardPasses
from ...core.batch_fields import field_name
from ...core.loss_history import LossHistory
from ...core.optimizers import OptimizerState
from ...core.own_code import Site, frame_at, site_of
from ...core.recent_batches import BatchRecord, Field, RecentBatches
from ...core.scheduler import TimeBudget
from ...core.session import current_session
from ...introspect import datasets
from ...introspect.tensors import plain, true_rows
from ...postmortem import Record
from ...postmortem.capsule import saving, weights
from ...postmortem.capsule.saving import Capsules

IGNORED_LABEL = -100
MAX_FILES = 64  # of one kind; the last is used again for all later models
_FILES = {"loss": "nan-loss.json", "skipped": "nan-skips.json"}

_files: dict[str, dict[int | None, str]] = {}
# A job that rolls back, or a sweep, may meet any number of them.
_costly = TimeBudget(free_seconds=5.0, share=0.02)


class Alert:
    """One model's non-finite value. `what` is "loss" if the gradients were finite."""

    def __init__(
        self,
        what: str,
        guilty: list[BackwardPass],
        loss: float | None,
        known: OptimizerState | None,
        since: int = 0,
        site: Site | None = None,
    ) -> None:
        """`since`: the step from which on the model's history counts."""
        self.what, self.step, self._known = what, guilty[0].step, known
        self.model = known.model if known else None
        since = max(since, known.first_step if known else 0)
        self._guilty = guilty
        self._site = site or site_of(sys._getframe())
        self.record: Record = {
            "what": what,
            "loss": None if loss is None else str(loss),
            "since": since,
            "history": LossHistory.current().rows(self.model, since, self.step),
        }

    def name_parameters(self, late: bool) -> None:
        started = perf_counter()
        if (self.what == "weights" or not late) and started >= _costly.due_at:
            self.record["parameters"] = _spoiled_names(self.what, self._known)
            _costly.spend(started)

    def save(self, **changes: Any) -> None:
        record = self.record
        if self._guilty:
            batches = [batch for made in self._guilty for batch in made.batches if batch]
            record.update(_suspect_batch(batches), frame=frame_at(self._site))
            record["optimizer"] = frame_at(self._known.built) if self._known else None
            self._guilty = []
        record.update(changes)
        over = record.get("recovered") or record.get("dropped") or record.get("streak") == 0
        self.withdraw() if over or self.what == "loss" else Capsules.current().non_finite.add(self)
        current_session().progress.save()
        head = {"rank": current_session().progress.rank(), "step": self.step, "model": self.model}
        current_session().writer.save(self._file(), {**head, "alert": record})

    def _file(self) -> str:
        kind = _FILES.get(self.what, "nan.json")
        names = _files.setdefault(kind, {})
        name = f"{min(len(names), MAX_FILES - 1)}.{kind}" if names else kind
        return names.setdefault(self.model, name)

    def withdraw(self) -> None:
        Capsules.current().non_finite.discard(self)

    def save_capsule(self, guilty: list[BackwardPass], no_weights: str) -> None:
        """A process has one capsule: that of the first fault that still stands."""
        started = perf_counter()
        due = started >= _costly.due_at or self.record.get("stopped")
        if not due or any(other.model != self.model for other in Capsules.current().non_finite):
            return
        if self.what in _FILES and Capsules.current().non_finite - {self}:
            return
        if self._known and optimizers.follows_another(self._known):
            # A relaunch would hand the batch and the weights to the model that comes first.
            saving.save("non-finite", [], self.step, "the job trains several models in turn")
        else:
            saving.save("non-finite", _with_same_batch(guilty), self.step, no_weights)
        _costly.spend(started)


def _with_same_batch(guilty: list[BackwardPass]) -> list[BackwardPass]:
    """A GAN makes several passes over one batch, and a replay has to go through them all."""
    recent = list(BackwardPasses.current().recent)
    at = next((n for n, made in enumerate(recent) if made is guilty[0]), 0)
    start = at
    while start and recent[at].batches and recent[start - 1].batches == recent[at].batches:
        start -= 1
    return [*recent[start:at], *guilty]


def _spoiled_names(what: str, known: OptimizerState | None) -> list[str]:
    optimizer = known and known.reference()
    own = set(map(id, optimizers.parameters(optimizer))) if optimizer else None
    names = []
    for name, tensor in weights.named_tensors().items():
        if own is not None and id(tensor) not in own:
            continue
        held = tensor.detach() if what == "weights" else tensor.grad if tensor.is_leaf else None
        if tensor.requires_grad and held is not None and not device_values.are_finite([held]):
            names.append(weights.short_name(name))
    return names[-200:]


def _suspect_batch(deliveries: list[BatchRecord]) -> Record:
    for delivery in deliveries:
        for field in delivery.fields:
            if found := bad_input(delivery, field) or _all_ignored(field):
                return {"batch": datasets.batch_record(delivery), **found}
    return {"batch": datasets.batch_record(deliveries[0])} if len(deliveries) == 1 else {}


def bad_input(delivery: BatchRecord, field: Field, even_if_usual: bool = False) -> Record | None:
    tensor = field.tensor
    if (
        tensor is None
        or not tensor.is_floating_point()
        or device_values.are_finite([tensor.detach()])
    ):
        return None
    # Missing values that the model masks, and -inf masks, are in the earlier batches too.
    earlier = (
        other.tensor
        for each in RecentBatches.current().newest_first()
        for other in each.fields
        if each.loader is delivery.loader
        and each.number < delivery.number
        and other.path == field.path
    )
    if not even_if_usual and any(
        t is not None and not device_values.are_finite([t]) for t in earlier
    ):
        return None
    bad = ~tensor.isfinite()
    rows = true_rows(bad)
    return {
        "bad_input": {
            "field": field_name(field.path),
            "value": str(plain(tensor[bad][0].item())),
            "samples": named_rows(delivery, rows, field.shape[0] if field.shape else 0),
            "rows": rows,
            "of_rows": field.shape[0] if field.shape else 1,
            "changed": delivery.leaves() is None
            and not tensor.is_inference()
            and tensor._version > 0,
        }
    }


def named_rows(delivery: BatchRecord, rows: list[int], of_rows: int) -> list[Any]:
    """The samples in these rows, where a row is certain to be that sample's."""
    feed = delivery.loader
    if delivery.keys and len(delivery.keys) == of_rows:
        return [delivery.keys[row] for row in rows]
    indices = datasets.indices_of(feed, delivery.indices)
    if not feed.batched:
        return datasets.sample_ids(feed, indices)
    if not feed.keeps_order:
        return []
    if feed.iterable:
        return datasets.positions(feed, delivery.worker, delivery.number, rows)
    return (
        datasets.sample_ids(feed, [indices[row] for row in rows]) if len(indices) == of_rows else []
    )


def _all_ignored(field: Field) -> Record | None:
    tensor = field.tensor
    if tensor is None or tensor.dtype != torch.int64 or not tensor.numel():
        return None
    return {"all_ignored": field_name(field.path)} if (tensor == IGNORED_LABEL).all() else None
