"""Batch normalisation got a single value per channel while training.

It cannot compute a variance from one value. Most often the dataset's size leaves a last batch of
one sample: pass `drop_last=True` to the training DataLoader.

If every batch has one sample, use a larger batch, or GroupNorm or LayerNorm. `DataParallel` splits
each batch among the GPUs, so a replica can get one sample from a larger batch. If this is
inference, call `model.eval()`. Do not call it for training: that also turns dropout off and
freezes the statistics.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import error_context
from torchmedic.analysis.bad_samples import BadSamples, Description, scan_claims
from torchmedic.analysis.message_text import lower_first
from torchmedic.probe.schema.error_context import Batch
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, place, rule

ERROR = (
    r"Expected more than 1 value per channel when training, got input size"
    r" (?:torch\.Size\()?(\[[\d, ]{1,80}\])"
)
DROP_LAST = "Pass `drop_last=True` to the training DataLoader."
LARGER = "Use batches of at least 2, or replace BatchNorm with GroupNorm or LayerNorm."
IF_INFERENCE = "If this is evaluation or inference, call `model.eval()` first."


@rule("single-sample-batch", anchors=("Expected more than 1 value per channel",))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    return scan_claims(evidence, ("lone",), _from_scan, _from_errors(evidence))


def _from_scan(bad: BadSamples) -> Description:
    layer = error_context.innermost_layer(bad.context)
    norm = f"{layer.kind} `{layer.path}`" if layer and layer.path else "BatchNorm"
    loader = bad.context.batch.loader if bad.context.batch else None
    size = f" in batches of {loader.batch_size}" if loader and loader.batch_size else ""
    return Description(
        f"{bad.group.epoch or 0:,} samples{size} leave a last batch of one, which {norm} refuses",
        ["In training it cannot compute a variance from one value per channel, and raises."],
        [DROP_LAST, "" if any(fact.trained for fact in bad.facts) else IF_INFERENCE],
        [
            place(loader.built if loader else None, "this loader makes the batch"),
            error_context.construction_place(layer, "is built here"),
        ],
        layer.path if layer else None,
    )


def _from_errors(evidence: Evidence) -> Iterator[Claim]:
    for seen in error_matches(evidence, ERROR):
        context = error_context.context_of(seen)
        layer = error_context.innermost_layer(context)
        norm = f"{layer.kind} `{layer.path}`" if layer and layer.path else "BatchNorm"
        explanation, fix = _cause(seen, context.batch)
        built = context.batch.loader.built if context.batch and context.batch.size == 1 else None
        yield seen.claim(
            title=f"{norm} got a batch of one sample, shape {seen.match[1]}, while training",
            explanation=["It cannot compute a variance from one value per channel.", explanation],
            fix=fix,
            related=[
                place(built, "this loader made the batch"),
                error_context.construction_place(layer, "is built here"),
            ],
            module=layer.path if layer else None,
            quotes=() if layer else seen.quotes,
        )


def _cause(seen: ErrorMatch, batch: Batch | None) -> tuple[str, list[str]]:
    if any(link.via == "replica" for link in seen.links):
        return "DataParallel splits each batch among the GPUs, and one got a single sample.", [
            f"{DROP_LAST} Make the batch size a multiple of the GPUs, with at least 2 for each."
        ]
    if batch is None or batch.size is None:
        return "Usually this is an epoch's last batch, when one sample is left over.", [
            DROP_LAST,
            f"If every batch has one sample: {lower_first(LARGER)}",
            IF_INFERENCE,
        ]
    size, length = batch.loader.batch_size, batch.loader.length
    if batch.size > 1:
        return f"The loader's latest batch had {batch.size} samples, so it is not this input.", [
            IF_INFERENCE,
            "In training, pass whole batches through this layer, or skip it when one row is left.",
        ]
    if size in (None, 1):
        return "The loader makes batches of one.", [LARGER, IF_INFERENCE]
    if size and length and length % size == 1:
        return f"{length:,} samples in batches of {size} leave a last batch of one.", [DROP_LAST]
    return f"The loader's last batch has one sample, not {size}.", [DROP_LAST]
