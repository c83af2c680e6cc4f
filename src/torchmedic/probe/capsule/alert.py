"""Records a non-finite value, with all that is known of it without a replay."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .. import gauge, journal, optimizers
from ..fields import field_name
from ..passes import Pass, passes
from ..postmortem import Record, datasets
from ..postmortem.tensors import plain, true_rows
from ..progress import progress
from ..ring import Delivery, Field, ring
from ..sheet import own_place, site_of
from . import saving, weights

IGNORED_LABEL = -100
SPOILED = "they were already spoiled when the news arrived"

_raised: set[str] = set()


def raise_alert(
    what: str, guilty: list[Pass], loss: float | None, optimizer: Any, sentry: Any, late: bool
) -> None:
    """`late`: the job has gone on since. `what` is "loss" if the gradients were finite."""
    if what in _raised:
        return
    _raised.add(what)
    harmless, step = what == "loss", guilty[0].step
    spoiled = what == "weights" or (late and what == "gradients")
    optimizer = optimizer or next(iter(optimizers.living()), None)
    rates = {at: float(rate) for at, rate in sentry.rates if isinstance(rate, (int, float))}
    alert = {
        "what": what,
        "loss": None if loss is None else str(loss),
        "spoiled": spoiled,
        "stopped": sentry.stops and not harmless,
        "frame": own_place(site_of(sys._getframe())),
        "optimizer": own_place(optimizers.known(optimizer).built) if optimizer else None,
        "parameters": [] if harmless or late else _spoiled_names(what),
        "history": [(at, value, rates.get(at)) for at, value in sentry.losses if at <= step],
        **_suspect_batch([batch for made in guilty for batch in made.batches if batch]),
    }
    progress.save()
    head = {"rank": progress.rank(), "step": step}
    journal.save("nan-loss.json" if harmless else "nan.json", {**head, "alert": alert})
    no_weights = SPOILED if spoiled else "training had moved on" if late and harmless else ""
    saving.save("non-finite", _with_same_batch(guilty), step, no_weights)
    journal.ring_bell()
    if alert["stopped"]:
        saving.wait_for_peers()


def was_raised() -> bool:
    """Whether a capsule of a harmful value exists, which a later crash must not replace."""
    return bool(_raised - {"loss"})


def _with_same_batch(guilty: list[Pass]) -> list[Pass]:
    """A GAN makes several passes over one batch, and a replay has to go through them all."""
    recent = list(passes.recent)
    at = next((n for n, made in enumerate(recent) if made is guilty[0]), 0)
    start = at
    while start and recent[at].batches and recent[start - 1].batches == recent[at].batches:
        start -= 1
    return [*recent[start:at], *guilty]


def _spoiled_names(what: str) -> list[str]:
    names = []
    for name, tensor in weights.named_tensors().items():
        held = tensor.detach() if what == "weights" else tensor.grad if tensor.is_leaf else None
        if tensor.requires_grad and held is not None and not gauge.are_finite([held]):
            names.append(weights.short_name(name))
    return names[-200:]


def _suspect_batch(deliveries: list[Delivery]) -> Record:
    for delivery in deliveries:
        for field in delivery.fields:
            if found := bad_input(delivery, field) or _all_ignored(field):
                return {"batch": datasets.batch_record(delivery), **found}
    return {"batch": datasets.batch_record(deliveries[0])} if len(deliveries) == 1 else {}


def bad_input(delivery: Delivery, field: Field, even_if_usual: bool = False) -> Record | None:
    tensor = field.tensor
    if tensor is None or not tensor.is_floating_point() or gauge.are_finite([tensor.detach()]):
        return None
    # Missing values that the model masks, and -inf masks, are in the earlier batches too.
    earlier = (
        other.tensor
        for each in ring.newest_first()
        for other in each.fields
        if each.feed is delivery.feed and each.number < delivery.number and other.path == field.path
    )
    if not even_if_usual and any(t is not None and not gauge.are_finite([t]) for t in earlier):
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


def named_rows(delivery: Delivery, rows: list[int], of_rows: int) -> list[Any]:
    """The samples in these rows, where a row is certain to be that sample's."""
    feed = delivery.feed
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
