"""Saves the capsule from which an exception can be replayed."""

from __future__ import annotations

import re

from ...core.backward_passes import BackwardPass, BackwardPasses
from ...core.loaders import Loaders
from ...core.recent_batches import BatchRecord, RecentBatches
from ...core.session import current_session
from ...core.watcher import DEVICE_FAILED
from ...schema.error_context import ErrorContext
from ...schema.errors import Raised
from ...schema.numerics import CapsuleReason
from . import saving

ABOUT_NUMBERS = r"(?i)\bnans?\b|\binf\b|finite|between 0 and 1|invalid values"
IN_BACKWARD = r"inplace operation|a second time"
# These may depend on what the model has learnt. Any other error shows on fresh weights too.
_NUMERIC = rf"{ABOUT_NUMBERS}|positive.definite|singular"
# Another rank's failure. This rank's batch has no part in it.
_OF_A_PEER = r"gloo/transport|NCCL|Connection (?:closed|reset) by peer|Timed out waiting"


def save_for(raised: Raised) -> None:
    message, context = raised.message, raised.context or ErrorContext()
    progress = current_session().progress
    if saving.Capsules.current().non_finite or not (progress.events or context.loading):
        return
    on_device = bool(re.search(DEVICE_FAILED, message))
    if not on_device and re.search(_OF_A_PEER, message):
        return
    batch, passes = _unmade_batch() if context.loading else _failing_batch(context), []
    # An error in backward often needs the step before it, so it is not fed one batch.
    if batch and not re.search(IN_BACKWARD, message):
        passes = [BackwardPass(progress.steps, [batch], BackwardPasses.current().rng)]
    needs_weights = re.search(_NUMERIC, message) and not on_device
    why_not = "the device can no longer be read" if on_device else "not needed"
    reason: CapsuleReason = "device" if on_device else "exception"
    saving.save(reason, passes, progress.steps, "" if needs_weights else why_not)


def _failing_batch(context: ErrorContext) -> BatchRecord | None:
    if (wanted := context.batch) is None:
        return None
    for batch in RecentBatches.current().newest_first():
        shapes = [tuple(field.shape) for field in batch.fields]
        if batch.number == wanted.number and all(field.shape in shapes for field in wanted.fields):
            return batch
    return None


def _unmade_batch() -> BatchRecord | None:
    """The batch that a loader failed to make: indices, and no values."""
    recent = reversed(Loaders.current().recent)
    loader = next((each for each in recent if None in each.ordered), None)
    if loader is None or loader.iterable:
        return None
    batch = BatchRecord(loader, loader.ordered[None], 0)
    batch.take_apart(object())
    return batch
