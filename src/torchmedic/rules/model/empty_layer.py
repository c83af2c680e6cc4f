"""A layer has a weight with no elements, such as `Linear(153, 0)`.

A size was computed and came out as 0, typically `int(n * ratio)` with a small ratio. torch only
warns ("Initializing zero-element tensors is a no-op"). On one device such a layer often runs, gives
an empty or all-zero output, and the model learns nothing through it. Under `DataParallel` older
versions lose its shape in the copy, and fail with "size mismatch, got 4096, 4096x153,0".

Fix the size where it is computed, and assert that it is positive. Going back to one GPU removes
the error and keeps the bug.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.error_matches import anchored, quoted
from torchmedic.model import wording
from torchmedic.probe.schema.base import Layer
from torchmedic.probe.schema.training import EmptyLayers
from torchmedic.rules import Claim, ErrorMatch, Evidence, claim, error_matches, rule

ERRORS = (
    r"size mismatch, got \d+, \d+x(?P<inputs>\d{1,18}), ?0\b",
    r"size mismatch, got input \(\d+\), mat \(\d+x(?P<inputs>\d{1,18})\), vec \(0\)",
    r"shapes cannot be multiplied \(\d+x\d+ and (?:0x\d+|(?P<inputs>\d{1,18})x0)\)",
    r"weight of size \[0, (?P<inputs>\d{1,18})|expected weight to be at least 1 at dimension 0",
)
ANCHORS = ("size mismatch", "multiplied", "weight of size", "weight to be")
# An empty layer's output makes a later operation fail.
EMPTY_OPERAND = r"\b\d+x0\b|\(0\)|\[(?:\d+, )+0\b|of 0 elements|got 0 channels|non-zero size"
ZERO_SIZE = r"\b(?:in_features|out_features)=0\b|^(?:\d+, )?0(?:,|$)"
CORRECT_THE_SIZE = (
    "Fix the size where it is computed (`max(1, ...)`, or a larger ratio), or leave the layer out."
)


@rule("empty-layer", refines=("shape-mismatch",))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    printed = [layer for layer in evidence.of(Layer) if _is_empty(layer)]
    crashed = False
    for error in error_matches(evidence, *anchored(ANCHORS, *ERRORS), EMPTY_OPERAND):
        context = error_context.context_of(error)
        layers = _likeliest_first(error, list(context.empty_layers) or printed)
        sharded = error.passes("deepspeed/", "/fsdp/")  # their stand-in weights are empty too
        if layers or (error.match.re.pattern in ERRORS and not context.layers and not sharded):
            crashed = True
            yield _claim(error, layers)
    if not crashed:
        yield from map(_trained_through, evidence.of(EmptyLayers))


def _title(layer: Layer) -> str:
    sizes = ", ".join(re.findall(r"\b\d+\b", layer.arguments)[:2])
    return f"{error_context.name_of(layer)} is {layer.kind}({sizes}): a layer with no weights"


def _trained_through(fact: EmptyLayers) -> Claim:
    layer, *others = fact.layers
    also = wording.listed(map(error_context.name_of, others), 2)
    return claim(
        fact,
        title=_title(layer),
        explanation=[
            "A size came out as 0, as `int(n * ratio)` does with a small ratio. The layer runs "
            "without an error, but its output is empty, and nothing is learnt through it.",
            f"Also empty: {also}." if others else "",
        ],
        fix=[CORRECT_THE_SIZE],
        severity="warning",
        at=layer.built or fact.backward,
        label="is built with 0 outputs" if layer.built else "runs through it",
        related=[error_context.construction_place(other, "is built here") for other in others[:2]],
        module=layer.path,
    )


def _is_empty(layer: Layer) -> bool:
    sized = layer.kind.startswith(("Linear", "Conv", "Embedding"))
    return sized and bool(re.search(ZERO_SIZE, layer.arguments))


def _likeliest_first(error: ErrorMatch, layers: list[Layer]) -> list[Layer]:
    """Put the layer that was being called first, then those with the error's input size."""
    called = [layer.path for layer in error_context.context_of(error).layers[-1:]]
    inputs = error.match.groupdict().get("inputs")
    return sorted(
        layers,
        key=lambda layer: (
            layer.path not in called,
            not re.search(rf"\b{inputs}\b", layer.arguments),
        ),
    )


def _claim(error: ErrorMatch, layers: list[Layer]) -> Claim:
    layer = layers[0] if layers else None
    if layer:
        title = _title(layer)
    else:
        inputs = error.match.groupdict().get("inputs")
        name = error_context.called_name(error) or "a layer"
        title = f"{name} has a weight with no elements" + f" ({inputs} inputs)" * bool(inputs)
    others = wording.listed((error_context.name_of(other) for other in layers[1:]), 2)
    replicated = any(link.via == "replica" for link in error.links) or error.calls("parallel_apply")
    return error.claim(
        *(() if layer is None or error.fact.origin.live else (layer,)),
        title=title,
        explanation=[
            "A size came out as 0, as `int(n * ratio)` does with a small ratio.",
            f"Also empty: {others}." if others else "",
            "DataParallel only exposes it: copying an empty weight loses its shape. On one GPU the"
            " layer runs, but nothing passes through it."
            if replicated
            else "",
        ],
        fix=[
            CORRECT_THE_SIZE,
            "Going back to one GPU would hide the error and keep the bug." if replicated else "",
        ],
        confidence="confirmed" if layer else "likely",
        related=[error_context.construction_place(layer, "is built here")],
        module=layer.path if layer else None,
        quotes=quoted(error.fact),
    )
