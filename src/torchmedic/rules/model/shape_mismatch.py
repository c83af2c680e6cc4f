"""A layer or an operation got tensors whose shapes do not fit.

The commonest case is a Linear layer after a flatten, sized for another input size: "mat1 and mat2
shapes cannot be multiplied (32x576 and 400x120)" means that it expects 400 features and gets 576.

Find out which side is wrong before you change one. A `view` or `reshape` that makes the error go
away can mix the samples of a batch; `x.flatten(1)` cannot. To move an axis, use `permute`.

`torchmedic run` names the layer, the line that built it, and the shapes on the failing line.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.claims import Claim, claim
from torchmedic.analysis.error_matches import ErrorMatch, Known, error_matches
from torchmedic.analysis.message_text import continuing, numbers_in
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Layer, Value
from torchmedic.probe.schema.error_context import ErrorContext, SampleId
from torchmedic.rules.model import _shape_errors
from torchmedic.rules.model._shape_errors import Expectation
from torchmedic.rules.rule import rule

LAST_AXIS = "features"


@rule(
    "shape-mismatch",
    anchors=("shapes cannot be multiplied", "must match the size of tensor", "Given groups="),
    refines=("compile-failed",),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    expectations = {each.pattern: each for each in _shape_errors.EXPECTATIONS}
    clashes = {known.pattern: known for known in _shape_errors.CLASHES}
    for seen in error_matches(evidence, *expectations, *clashes):
        pattern = seen.match.re.pattern
        if pattern in clashes:
            yield _clash(seen, clashes[pattern])
        elif expectations[pattern].kind == "Linear" and not _in_linear(seen):
            yield _clash(seen, _shape_errors.PRODUCT)
        else:
            yield _unmet(seen, expectations[pattern])


def _in_linear(seen: ErrorMatch) -> bool:
    """Most such errors are a Linear layer's, so it counts as one unless a product shows."""
    frames = error_context.frames_of(seen)
    if not frames or frames[-1].within("torch/nn/") or "linear" in frames[-1].code.lower():
        return True
    return not re.search(r"@|matmul|mm\(", frames[-1].code)


def _unmet(seen: ErrorMatch, expectation: Expectation) -> Claim:
    scene, figures = error_context.scene_of(seen), seen.match.groupdict("")
    layer = scene.layers[-1] if scene.layers and scene.layers[-1].arguments else None
    name = (
        error_context.name_of(layer)
        if layer
        else error_context.called_name(seen) or f"a {expectation.kind} layer"
    )
    wanted, got, unit = figures["wanted"], figures["got"], expectation.unit
    shape = (
        layer.inputs[0].shape if layer and layer.inputs else numbers_in(figures.get("shape", ""))
    )
    hint, fix = _resize(layer, name, expectation, wanted, got)
    if changed := _changed_input(scene):
        hint, fix = changed
    elif misplaced := _misplaced(shape, int(wanted), unit):
        # Two sizes may be equal by chance, so the plain remedy stays on offer.
        hint, fix = misplaced[0], [misplaced[1], f"If the layout is right: {continuing(fix[0])}"]
    return claim(
        *seen.cites,
        title=f"{name} expects {wanted} {unit}, but gets {got}",
        explanation=[
            f"Its input has shape {wording.shape(shape)}{_origin(layer)}." if shape else "",
            hint,
        ],
        fix=fix,
        related=[
            error_context.built(layer, f"is built for {wanted} {unit}"),
            error_context.data_place(scene) if changed else None,
        ],
        samples=_lone_sample(scene) if changed else (),
        module=scene.layers[-1].path if scene.layers else None,
        quotes=() if layer else seen.quotes,
    )


def _changed_input(scene: ErrorContext) -> tuple[str, list[str]] | None:
    """The model took the earlier batches, so it is this batch that is wrong."""
    if scene.batch is None or not scene.batch.usual:
        return None
    usual = scene.batch.usual[0]
    now = next(field for field in scene.batch.fields if field.name == usual.name)
    lone = _lone_sample(scene)
    whose = error_context.sample_names(scene, lone) if lone else "this batch"
    return (
        f"Earlier batches had samples of shape {wording.shape(usual.shape[1:])}, but {whose} has"
        f" {wording.shape(now.shape[1:])}.",
        ["Bring every sample to the earlier shape where it is loaded, for each split alike."],
    )


def _lone_sample(scene: ErrorContext) -> tuple[SampleId, ...]:
    """The first batch of another loader may only be the first of many."""
    batch = scene.batch
    return batch.samples if batch and batch.size == 1 and batch.number else ()


def _origin(layer: Layer | None) -> str:
    before = layer.inputs[0].reshaped_from if layer and layer.inputs else ()
    return f", reshaped from {wording.shape(before)}" if before else ""


def _misplaced(shape: tuple[int, ...], wanted: int, unit: str) -> tuple[str, str] | None:
    """The input has the right size, but not on the axis where the layer looks for it."""
    if len(shape) < 3:
        return None
    if unit == LAST_AXIS and math.prod(shape[1:]) == wanted:
        return f"Flattened, each sample has exactly {wanted}.", "Flatten it first: `x.flatten(1)`."
    if unit != LAST_AXIS and shape[-1] == wanted:
        order = ", ".join(map(str, [0, len(shape) - 1, *range(1, len(shape) - 1)]))
        return (
            f"Its last axis has {wanted}, so the channels seem to come last.",
            f"Move them to the front: `x.permute({order})`. `view` would scramble the values.",
        )
    if unit == LAST_AXIS and shape[1] == wanted:
        return (
            f"Axis 1 has {wanted}, but this layer reads the last axis.",
            "If axis 1 holds the features, move it to the end (`x.movedim(1, -1)`), or pool the"
            " later axes away.",
        )
    return None


def _resize(
    layer: Layer | None, name: str, expectation: Expectation, wanted: str, got: str
) -> tuple[str, list[str]]:
    before = layer.inputs[0].reshaped_from if layer and layer.inputs else ()
    rebuild = f"Build {name} with `{expectation.argument}={got}`"
    if expectation.unit == LAST_AXIS and len(before) > 2:
        product = " x ".join(map(str, before[1:]))
        return f"The number follows from the input's size: {product}.", [
            f"{rebuild}, or resize the inputs to the size that it was designed for."
        ]
    if expectation.kind == "convolution" and {wanted, got} <= {"1", "3", "4"}:
        mode = {"1": "L", "3": "RGB", "4": "RGBA"}[wanted]
        convert = f'Convert the images as they are loaded (`.convert("{mode}")`)'
        return "", [f"{convert}, or {continuing(rebuild)}."]
    doubled = expectation.kind == "Linear" and int(got) == 2 * int(wanted)
    hint = "That is twice as many, as after a bidirectional RNN or a `cat`." if doubled else ""
    return hint, [f"{rebuild}, or make the step before it give {wanted}."]


def _per_sample(values: tuple[Value, ...], figures: dict[str, str]) -> str:
    """For `view(-1, n)`: the n that would fit."""
    viewed = [value.shape for value in values if math.prod(value.shape) == int(figures["a"])]
    asked = re.fullmatch(r"\[-1, (\d+)\]", figures["first"])
    if not (asked and viewed and len(viewed[0]) > 2):
        return ""
    size = math.prod(viewed[0][1:])
    return f"Each sample has {size} values, not {asked[1]}: the next layer must take {size} too."


def _clash(seen: ErrorMatch, known: Known) -> Claim:
    scene, figures = error_context.scene_of(seen), seen.match.groupdict("")
    layer = error_context.innermost(scene)
    stock = layer if layer and layer.arguments else None
    values = stock.inputs if stock else error_context.operands(seen)
    known = known.filled(seen)
    return claim(
        *seen.cites,
        title=known.title,
        explanation=[
            error_context.described(values, "shape"),
            _per_sample(values, figures) if "viewed as" in known.title else "",
            *known.explanation,
        ],
        fix=known.fix,
        related=[error_context.built(stock, "is built here")],
        module=layer.path if layer else None,
        quotes=seen.quotes,
    )
