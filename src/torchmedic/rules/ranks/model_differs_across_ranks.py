"""The ranks built different models, or could not compare them.

DistributedDataParallel checks at its start that every rank has the same trainable parameters, in
the same order and with the same shapes. They differ when a size comes from a rank's own share of
the data (classes, vocabulary), when layers are built from a `set`, or when only one rank adds,
freezes or resizes a layer.

A count of exactly 0, or an absurd one, usually means something else: the comparison is the job's
first collective, and it failed. Then a rank came too late, or the link between the GPUs is broken.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.error_matches import anchored
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, claim, error_matches, rule

COUNTS = (
    r"same model across all ranks, but Rank (?P<here>\d+) has (?P<mine>\d{1,20}) params, "
    r"while rank (?P<there>\d+) has inconsistent (?P<theirs>-?\d{1,20}) params"
)
SHAPES = (
    r"\[(?P<index>\d+)\] in this process with (?P<what>sizes|strides) (?P<sizes>\[[\d, ]*\]) "
    r"appears not to match (?:sizes|strides) of the same param"
)
MAX_TENSORS = 1_000_000  # a larger count is uninitialised memory
COMPARE = (
    "Print the names and shapes of the trainable parameters on each rank just before this line, "
    "and compare them."
)
CAUSES = (
    "Look for a size taken from a rank's own data, a layer added or frozen on one rank, or layers "
    "built from a `set`."
)


@rule(
    "model-differs-across-ranks",
    anchors=("same model across all ranks", "of the same param in process"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    for seen in error_matches(evidence, *anchored(("same model", "same param"), COUNTS, SHAPES)):
        yield _counts(seen) if seen.match.re.pattern == COUNTS else _shapes(seen)


def _counts(seen: ErrorMatch) -> Claim:
    here, mine, there, theirs = seen.match.group("here", "mine", "there", "theirs")
    title = f"rank {here} has {mine} trainable parameters and rank {there} reports {theirs}"
    if 0 < int(theirs) < MAX_TENSORS:
        return claim(
            *seen.cites,
            title=title,
            explanation=["DDP needs the same parameters on every rank. The counts are of tensors."],
            fix=[COMPARE, CAUSES],
            ranks=(),
            quotes=(),
        )
    return claim(
        *seen.cites,
        title=title,
        explanation=f"DDP refuses a model without parameters, so {theirs} is probably not a real "
        "count: the exchange itself failed. A rank came too late, or the link between the GPUs is "
        "broken.",
        fix=[
            COMPARE,
            "If they agree, test a bare all_reduce under `NCCL_DEBUG=INFO`. If "
            "`NCCL_P2P_DISABLE=1` cures it, check the machine's ACS and IOMMU settings.",
        ],
        confidence="possible",
        ranks=(),
        quotes=(),
        follows=(Effect.ENDS_RANK,),
    )


def _shapes(seen: ErrorMatch) -> Claim:
    index, what, sizes = seen.match.group("index", "what", "sizes")
    return seen.claim(
        title=f"parameter {index}, with sizes {sizes} here, has other {what} on rank 0",
        explanation=["DDP needs the same parameters, in the same order and layout, on every rank."],
        fix=[COMPARE, CAUSES]
        if what == "sizes"
        else ["Use one memory format (such as `channels_last`) on all ranks before wrapping."],
        quotes=(),
    )
