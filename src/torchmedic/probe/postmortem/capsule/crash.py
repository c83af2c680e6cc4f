"""The capsule of an exception."""

from __future__ import annotations

import re
from typing import Any

from ...core.backward_passes import BackwardPass, BackwardPasses
from ...core.loaders import Loaders
from ...core.recent_batches import BatchRecord, RecentBatches
from ...core.session import current_session
from ...core.watcher import DEVICE_FAILED
from .. import Record
from . import saving

ABOUT_NUMBERS = r"(?i)\bnans?\b|\binf\b|finite|between 0 and 1|invalid values"
IN_BACKWARD = r"inplace operation|a second time"
# These may depend on what the model has learnt. Any other error shows on fresh weights too.
_NUMERIC = rf"{ABOUT_NUMBERS}|positive.definite|singular"
# Another rank's failure. This rank's batch has no part in it.
_OF_A_PEER = r"gloo/transport|NCCL|Connection (?:closed|reset) by peer|Timed out waiting"


def save_for(raised: Record) -> None:
    if saving.Capsules.current().non_finite or not (
        current_session().progress.events or raised.get("scene", {}).get("loading")
    ):
        return
    message, scene = raised["message"], raised.get("scene", {})
    on_device = bool(re.search(DEVICE_FAILED, message))
    if not on_device and re.search(_OF_A_PEER, message):
        return
    delivery = _failing_batch(scene)
    # An error in backward often needs the step before it, so it is not fed one batch.
    in_backward = bool(re.search(IN_BACKWARD, message))
    chosen = (
        [BackwardPass(current_session().progress.steps, [delivery], BackwardPasses.current().rng)]
        if delivery and not in_backward
        else []
    )
    needs_weights = re.search(_NUMERIC, message) and not on_device
    why_not = "the device can no longer be read" if on_device else "not needed"
    reason = "device" if on_device else "exception"
    saving.save(reason, chosen, current_session().progress.steps, "" if needs_weights else why_not)


def _failing_batch(scene: Record) -> BatchRecord | None:
    batch: Any = scene.get("batch")
    if scene.get("loading"):
        return _unmade_batch()
    for delivery in RecentBatches.current().newest_first() if batch else ():
        rows = [tuple(field.shape) for field in delivery.fields]
        same_shapes = all(field.shape in rows for field in batch.fields)
        if delivery.number == batch.number and same_shapes:
            return delivery
    return None


def _unmade_batch() -> BatchRecord | None:
    """The batch that a loader failed to make: indices, and no values."""

    feed = next((feed for feed in reversed(Loaders.current().recent) if None in feed.ordered), None)
    if feed is None or feed.iterable:
        return None
    delivery = BatchRecord(feed, feed.ordered[None], 0)
    delivery.take_apart(object())
    return delivery
