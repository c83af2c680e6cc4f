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

from torchmedic.analysis.claims import Claim, claim
from torchmedic.analysis.error_matches import Known, known_errors
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.training import MissedUpdates, ScalingMistake
from torchmedic.rules.rule import rule

ORDER = "Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)`, then `scaler.update()`."
MISUSES = (
    Known(
        r"Attempting to unscale FP16 gradients",
        "trainable parameters are stored in fp16 while a GradScaler is in use",
        (
            "Mixed precision needs float32 weights: autocast makes the fp16 copies itself. Small "
            "updates to fp16 weights would be rounded away.",
        ),
        (
            "Remove `.half()`, and give `from_pretrained` `dtype=torch.float32` (`torch_dtype` in "
            "older transformers): from version 5 its default is the checkpoint's own.",
            "With a frozen fp16 base, as in LoRA, cast only the trainable parameters to float32.",
            "Do not patch in `allow_fp16=True`: the updates would still be lost.",
        ),
    ),
    Known(
        r"_amp_foreach_non_finite_check_and_unscale\w*\"? not implemented for '?BFloat16",
        "a GradScaler was given bfloat16 gradients",
        ("The scaler is for fp16. bfloat16 has float32's range and needs none.",),
        ("Choose one: bf16 with no scaler (`bf16=True`), or fp16 with float32 weights.",),
    ),
    Known(
        r"(?P<loss>binary_cross_entropy|BCELoss).{0,60} unsafe to autocast",
        "binary cross-entropy on probabilities is not allowed under autocast",
        ("In half precision a probability rounds to 0 or 1, and its gradient overflows.",),
        ("Remove the last sigmoid, and use `BCEWithLogitsLoss` on the logits.",),
    ),
    Known(
        r"No inf checks were recorded for this optimizer",
        "the GradScaler found no gradients in this optimizer",
        (
            "None of its parameters got one: they are frozen or cut off from the loss, the model "
            "was replaced after the optimizer was built, or no backward ran.",
        ),
        ("Check that one of the optimizer's own parameters has a `.grad` just before this line.",),
    ),
    Known(
        r"No inf checks were recorded prior to update",
        "`scaler.update()` was called with no `scaler.step()` before it",
        ("The scaler learns of overflows in `step`, so it has nothing to update from.",),
        (ORDER, "When accumulating gradients, call both only on the steps that update."),
    ),
    Known(
        r"(?P<call>unscale_|step)\(\) (?:has already been called|is being called after step)",
        "`scaler.{call}()` was called twice, or out of order, within one step",
        ("The scaler allows one `unscale_` and then one `step` between two updates.",),
        (ORDER, "When accumulating gradients, unscale and clip only on the steps that update."),
    ),
    Known(
        r"Attempted (?P<call>\w+) but (?:its )?_scale is None",
        "`scaler.{call}()` was called, but no loss had been scaled",
        ("The backward pass did not go through `scaler.scale(loss)`.",),
        (ORDER, "Under accelerate or Lightning, use their own backward call."),
    ),
)


@rule(
    "amp-misuse",
    anchors=("unscale FP16 gradients", "unsafe to autocast", "No inf checks were recorded"),
    refines=("dtype-mismatch", "non-finite"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    yield from known_errors(evidence, *MISUSES)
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
        explanation=[
            f"The GradScaler divides them only afterwards, so the limit of {fact.limit:g} acts as "
            f"one of {fact.limit / fact.scale:.2g}. Nearly every gradient is cut down to that."
        ],
        fix=[
            "Call `scaler.unscale_(optimizer)` just before clipping. Under accelerate, clip with "
            "`accelerator.clip_grad_norm_`."
        ],
        severity="warning",
        at=fact.at,
        label="comes before `unscale_`",
    )


def _unscaled(fact: ScalingMistake) -> Claim:
    return claim(
        fact,
        title="the backward pass runs in float16, and no GradScaler scales the loss",
        explanation=[
            f"{wording.count(fact.operations, 'layer')} ran in float16, where a gradient "
            "below 6e-05 loses digits and one below 3e-08 becomes 0."
        ],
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
