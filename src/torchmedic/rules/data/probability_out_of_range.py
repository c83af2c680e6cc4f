"""A value that must be a probability is outside 0..1, or is NaN.

`BCELoss` takes probabilities for both its input and its target. Raw model outputs belong in
`BCEWithLogitsLoss`, which is also more stable. Targets of -1 and 1, or masks of 0 and 255, must be
mapped to 0 and 1. If a sigmoid is already there, the value is a NaN, and the fault lies earlier.

Sampling (`multinomial`, `bernoulli`, `torch.distributions`) makes the same demand. Its message
"probability tensor contains either inf, nan or element < 0" is reported as `non-finite`.

Do not clamp the input: that stops the gradient where the model is most wrong, and keeps a NaN.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import BadSamples, Description, added_after_loading
from torchmedic.analysis.cuda import kernel_asserts
from torchmedic.model import wording
from torchmedic.probe.schema.error_context import ErrorContext, OutOfRange
from torchmedic.rules import Claim, Effect, Evidence, Raised, claim, error_matches, rule
from torchmedic.rules.data._out_of_range import (
    bad_values,
    correct_samples,
    has_few_bad_samples,
    is_widespread,
    number_text,
    range_claims,
)

LOSS_CHECKS = r"(?:input|target)_val >= zero|input >= 0\. &&"
SAMPLING_CHECKS = r"0 <= p4? && p4? <= 1|val >= zero|sum > accZero"
LOSS_ERRORS = (
    r"all elements of (?P<operand>input|target) should be between 0 and 1",
    r"(?P<operand>input) value should be between 0~1",
)
SAMPLING_ERRORS = (
    r"invalid multinomial distribution|Expected p_in >= 0"
    r"|Expected parameter probs .{0,300} to satisfy the constraint"
)
# By the name of the autograd node. A reshape says nothing about what produced its input.
PRODUCERS = {"addmm": "a Linear layer", "mm": "a Linear layer", "convolution": "a convolution"}
PRODUCERS |= dict.fromkeys(("view", "unsafeview", "squeeze", "unsqueeze", "select", "slice"), "")
USE_LOGITS = "Use `BCEWithLogitsLoss` on the raw outputs, in place of `BCELoss`."
IF_NAN = "If a sigmoid is already there, the outputs are NaN: find where the first one arises."
MAP_TARGETS = "Map the targets to 0..1 where they are loaded."
NO_CLAMP = "Do not clamp the outputs: that stops their gradient, and keeps a NaN."
SAMPLING = (
    "probabilities to sample from are negative, too large or not finite",
    ["After a softmax or a sigmoid they are NaN: the logits were not finite, or all masked."],
    [
        "Check the logits with `torch.isfinite`. In float16 they may have overflowed: try bfloat16"
        " or float32.",
        "If these are raw scores, apply a softmax or a sigmoid first.",
    ],
)


@rule(
    "probability-out-of-range",
    anchors=(*kernel_asserts.ANCHORS, "should be between 0"),
    leads_to=(Effect.BREAKS_CUDA,),
    follows=(Effect.YIELDS_NAN,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    return range_claims(evidence, "probability", _from_scan, _from_crash, _from_messages(evidence))


def _from_scan(bad: BadSamples, violation: OutOfRange) -> Description:
    few_bad = bool(bad.group.samples) and not is_widespread(violation)
    span = f"The targets run from {_span(violation)}."
    return Description(
        f"{bad.subject('has', 'have')} a target of {bad_values(violation)}, but "
        "binary cross-entropy takes only 0..1",
        [bad.extent() if few_bad else span, added_after_loading(bad)],
        [correct_samples(bad.context, violation, "target") if few_bad else MAP_TARGETS],
        blames_samples=few_bad,
    )


def _from_messages(evidence: Evidence) -> Iterator[Claim]:
    for seen in error_matches(evidence, *LOSS_ERRORS):
        if error_context.context_of(seen).out_of_range is None:
            title, explanation, fix = _without_values(seen.match["operand"])
            yield claim(*seen.cites, title=title, explanation=explanation, fix=fix)
    for assertion in kernel_asserts.assertions(evidence, f"{LOSS_CHECKS}|{SAMPLING_CHECKS}"):
        operand = next((word for word in ("target", "input") if word in assertion.check), None)
        yield assertion.claim(*(_without_values(operand) if operand else SAMPLING))
    for seen in error_matches(evidence, SAMPLING_ERRORS):
        if not re.search(r"\bnan\b", seen.fact.text):  # that is `non-finite`
            yield claim(*seen.cites, title=SAMPLING[0], explanation=SAMPLING[1], fix=SAMPLING[2])


def _without_values(operand: str) -> tuple[str, list[str], list[str]]:
    title = f"binary cross-entropy got {'a target' if operand == 'target' else 'an input'}"
    title += " outside 0..1, or a NaN"
    if operand == "target":
        return title, ["Labels of -1 and 1, or masks of 0 and 255, do this."], [MAP_TARGETS]
    return title, ["It takes probabilities, not raw outputs."], [USE_LOGITS, IF_NAN, NO_CLAMP]


def _from_crash(raised: Raised, context: ErrorContext, violation: OutOfRange) -> Description:
    operand, span = violation.operand, _span(violation)
    if "nan" in violation.values:
        title = f"binary cross-entropy got NaN in its {operand.name}"
        explanation = (
            f"It is in {wording.count(violation.count, 'value')}, and arose before this line."
        )
        if violation.field is not None or operand.name == "target":
            fix = ["Fill in or drop the missing values where the data is loaded."]
        else:
            fix = [
                "Check the batch for NaN. If it is clean, look for a division by 0 or a `log` in"
                " the model, or lower the learning rate."
            ]
    elif operand.name == "target":
        title = f"binary cross-entropy takes targets in 0..1, and got {bad_values(violation)}"
        explanation = f"This batch's targets run from {span}."
        few_bad = has_few_bad_samples(violation)
        fix = [correct_samples(context, violation, "target") if few_bad else MAP_TARGETS]
    else:
        title = f"binary cross-entropy takes inputs in 0..1, and got values from {span}"
        producer = (operand.made_by or "").partition("Backward")[0].lower()
        producer = PRODUCERS.get(producer, producer and f"`{producer}`")
        explanation = f"They come from {producer}, not straight from a sigmoid." if producer else ""
        fix = [USE_LOGITS, NO_CLAMP]
    from_data = violation.field is not None or violation.table is not None
    # Where many targets are out of range, their encoding is at fault, not any sample.
    blamed = from_data and ("nan" in violation.values or not is_widespread(violation))
    related = [error_context.data_place(context) if from_data else None]
    return Description(title, [explanation], fix, related, blames_samples=blamed)


def _span(violation: OutOfRange) -> str:
    return f"{number_text(violation.low)} to {number_text(violation.high)}"
