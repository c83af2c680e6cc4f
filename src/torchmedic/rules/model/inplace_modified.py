"""A tensor that backward needs was changed in place.

Autograd keeps some tensors from the forward pass. The error is raised in `backward`, but the
mistake is earlier: `x += y`, `x[i] = v`, a method that ends in `_`, or `inplace=True`, applied to
the output of an operation such as ReLU, sigmoid or softmax. Write `x = x + y`, or `clone()` first.

If the tensor is a weight, an optimizer changed it between a forward pass and its backward, as in a
GAN that steps one network before the other's loss is backpropagated. Reorder the steps, or run the
forward pass again.

Do not write through `.data`: that silences the check and gives wrong gradients.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import operator_names
from torchmedic.analysis.message_text import first_group
from torchmedic.probe.schema.numerics import InPlaceWrite, ReplayTrace
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, place, rule

SAVED = r"variables needed for gradient|gradient computation has been modified"
NO_DATA = "Do not go through `.data`: that silences the check and gives wrong gradients."
OUT_OF_PLACE = ["Use the out-of-place form, such as `x = x + y`, or `clone()` it first.", NO_DATA]
REORDER = [
    "Call `backward` on every loss before any optimizer steps, or run the forward pass again after"
    " the step. Detach what is carried over from the last step.",
    "If you added `retain_graph=True` to silence an earlier error, take it out.",
]
# A Linear layer's weight is saved transposed.
WEIGHT_VIEWS = ("TBackward", "AsStridedBackward", "T", "AsStrided")


@rule("inplace-modified", anchors=("modified by an inplace operation",))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    rewrites = (trace.rewrite for trace in evidence.of(ReplayTrace))
    traced = [rewrite for rewrite in rewrites if rewrite and rewrite.writer]
    for error in error_matches(evidence, SAVED):
        yield _from_replay(error, traced[0]) if traced else _from_message(error)


def _from_replay(error: ErrorMatch, write: InPlaceWrite) -> Claim:
    saver, writer = write.saver, write.writer or write.saver
    saved_by = f"`{operator_names.operator_name(saver.name)}`"
    if write.by_optimizer:
        title = f"the optimizer changed a weight that {saved_by} had saved for a later backward"
        fix = REORDER
    else:
        title = (
            f"the in-place `{writer.name}` overwrites a tensor that {saved_by} saved for backward"
        )
        fix = OUT_OF_PLACE
    return error.claim(
        title=title,
        explanation="The error is raised only later, when `backward` asks for that tensor.",
        fix=fix,
        at=writer.frame,
        label="changed here",
        related=[place(saver.frame, f"{saved_by} saves it here")],
        module=saver.module if write.by_optimizer else writer.module,
        quotes=(),
    )


def _from_message(error: ErrorMatch) -> Claim:
    text = error.fact.text
    shape = first_group(r"Tensor (\[[\d, ]{0,120}\])\]|Type (\[[\d, ]{0,120}\])\]", text)
    maker = first_group(r"which is output \d+ of (\w{1,80})", text)
    versions = re.search(r"is at version (\d{1,18}); expected version (\d{1,18})", text)
    tensor = f"a tensor of shape {shape}" if shape else "a tensor"
    is_weight = maker.rstrip("0123456789") in WEIGHT_VIEWS or bool(versions and not maker)
    if is_weight:
        title = f"{tensor}, probably a weight, changed between a forward pass and its backward"
        cause = (
            "An `optimizer.step()` does that, as does a second forward through BatchNorm in DDP."
        )
        fix = REORDER
    else:
        made = f", the output of {maker}," if maker else ""
        title = f"{tensor}{made} was changed in place before backward used it"
        operation = re.sub(r"(?:Backward)?\d*$", "", maker).lower()
        after = f"after the `{operation}` that gives this shape" if maker else "in the forward pass"
        cause = f"Look {after} for `+=`, `x[...] =`, `inplace=True`, or a method that ends in `_`."
        fix = OUT_OF_PLACE
    replay = "torchmedic replay" if error.fact.origin.live else "torchmedic run --replay"
    return error.claim(
        title=title,
        explanation=["The backward pass only found out: the change came earlier.", cause],
        fix=fix if "backtrace further above" in text else [*fix, f"`{replay}` names the line."],
        confidence="likely" if is_weight else "confirmed",
    )
