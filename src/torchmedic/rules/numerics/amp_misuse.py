"""Mixed precision is set up in a way that cannot work.

The working recipe keeps the trainable weights in float32, and lets autocast pick the precision:

    with torch.autocast("cuda", dtype=torch.float16):
        loss = criterion(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)  # only if you clip, and once for each step
    scaler.step(optimizer)
    scaler.update()

Do not also call `model.half()`, or load trainable weights as float16. With bfloat16, use no
GradScaler.

Two mistakes raise nothing. Clipping before `unscale_` shrinks every update by the scale, and
float16 with no scaler rounds small gradients to 0.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.model import wording
from torchmedic.probe.schema.training import MissedUpdates, ScalingMistake
from torchmedic.rules import Claim, Evidence, claim, rule

ORDER = "Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)`, then `scaler.update()`."


@rule("amp-misuse", refines=("dtype-mismatch", "non-finite"))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    # Weights that round their updates away have the same cure, and are the larger fault.
    rounded = {fact.origin.model for fact in evidence.of(MissedUpdates) if fact.why == "rounded"}
    for fact in evidence.of(ScalingMistake):
        if fact.mistake == "clipped":
            yield _clipped(fact)
        elif fact.origin.model not in rounded:
            yield _unscaled(fact)


def _clipped(fact: ScalingMistake) -> Claim:
    return claim(
        fact,
        title=f"`{fact.function}` clips gradients that are still multiplied by {fact.scale:,.0f}",
        explanation=f"The GradScaler divides them only afterwards, so the limit of {fact.limit:g} "
        f"acts as one of {fact.limit / fact.scale:.2g}. Nearly every gradient is cut down to that.",
        fix="Call `scaler.unscale_(optimizer)` just before clipping. Under accelerate, clip with "
        "`accelerator.clip_grad_norm_`.",
        severity="warning",
        at=fact.at,
        label="comes before `unscale_`",
    )


def _unscaled(fact: ScalingMistake) -> Claim:
    return claim(
        fact,
        title="the backward pass runs in float16, and no GradScaler scales the loss",
        explanation=f"{wording.count(fact.operations, 'layer')} ran in float16, where a gradient "
        "below 6e-05 loses digits and one below 3e-08 becomes 0.",
        fix=[
            "Keep the weights in float32, and use `torch.autocast`." * fact.half_weights,
            "Use a `torch.amp.GradScaler`, or autocast to bfloat16, which needs none.",
            ORDER,
        ],
        severity="warning",
        confidence="likely",
        at=fact.at,
        label="the loss is not scaled",
    )
