"""Works out what a caught error cost, from how far its process came afterwards."""

from __future__ import annotations

from torchmedic.model.findings import Severity
from torchmedic.probe.schema.errors import Cost, Handling, Raised, Swallowed

MIN_SKIPPED = 5
ERROR_SHARE, WARNING_SHARE = 0.5, 0.2  # of the batches


def cost_of(
    raised: Raised,
    handling: Handling,
    steps: int,
    batches: int,
    went_on: bool,
    others_stepped: bool,
) -> Swallowed | None:
    """Returns None if it cost no training.

    steps, batches: of its process, in the end; the batches roughly.
    went_on: it loaded or stepped after the error.
    others_stepped: another process of the job took steps.
    """
    contexts = [link.context for link in raised.chain() if link.context]
    batch = next((context.batch for context in contexts if context.batch), None)
    loading = any(context.loading for context in contexts)

    def swallowed(cost: Cost, severity: Severity, lost: int = 0) -> Swallowed:
        return Swallowed(
            origin=raised.origin,
            error=raised.text,
            raised_at=raised.own_frame,
            handling=handling,
            steps=steps,
            batch=batch,
            cost=cost,
            severity=severity,
            lost=lost,
        )

    if handling.intended:
        return None
    skipped = handling.count
    if handling.empty_step:
        steps = max(steps - skipped, 0)
    # A batch that failed to load was never delivered. Without a loader, none was.
    tried = batches + skipped * loading if batches else steps + skipped
    lost = min(skipped, tried - steps)
    every_batch = handling.has_optimizer and MIN_SKIPPED <= skipped >= ERROR_SHARE * tried
    meant_to_train = handling.before_step and (handling.has_optimizer or not went_on)
    if not steps and (meant_to_train or handling.left_training or every_batch):
        if others_stepped and not handling.left_training and not every_batch:
            return swallowed("survived", "note")
        return swallowed("all steps", "error", lost=lost)
    if handling.left_training:
        if steps > handling.last_step or handling.trial:
            return swallowed("survived", "note")
        return swallowed("training", "error")
    if handling.skipped_training and steps == handling.last_step and not handling.trial:
        return swallowed("training", "error")
    if handling.before_step and (handling.last_step or "out of memory" not in raised.message):
        if handling.retries:  # only a failure that no step followed is known to have cost one
            lost = min(lost, handling.in_a_row) if steps == handling.last_step else 0
        if lost >= MIN_SKIPPED and lost >= WARNING_SHARE * tried:
            return swallowed("batches", "error" if lost >= ERROR_SHARE * tried else "warning", lost)
    elif batch and handling.left_loop and not went_on and (loading or batches):
        return swallowed("loop", "warning" if steps else "error")
    return None
