"""Tells from their digests whether two workers or ranks delivered the same samples."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchmedic.probe.schema.duplicates import WorkerSamples

MIN_DISTINCT = 4  # fewer may be equal by chance, or be padding
MIN_PATTERNS = 24  # runs of four labels; a cycle or a sorted list has few
# Two readers that draw with replacement repeat themselves as often as each other, so this many
# shared samples and no repeats come about once in 65,000 times.
MIN_SHARED = 16
# The overlap gives the size of the pool that both read. This much more than one of them delivered
# still means that each read all of it, since the figure is an estimate.
POOL_SLACK = 1.5


def same_order(sequences: Sequence[Sequence[object]]) -> int:
    """Return the length of the sequences if they are all equal and not constant, else 0."""
    length = min(map(len, sequences), default=0)
    first = sequences[0][:length] if length else ()
    varied = len(set(first)) >= max(MIN_DISTINCT, length / 2) and None not in first
    return length if varied and _all_alike(sequences, length) else 0


def same_label_order(readers: Sequence[WorkerSamples]) -> int:
    """Like `same_order`, but for the labels, which a random transform does not change."""
    sequences = [reader.marks for reader in readers]
    length = min(map(len, sequences), default=0)
    first = sequences[0][:length] if length else ()
    patterns = {first[n : n + 4] for n in range(length - 3)}
    changes = sum(one != other for one, other in itertools.pairwise(first))
    irregular = len(patterns) >= max(MIN_PATTERNS, 2 * len(set(first))) and 3 * changes > length
    return length if irregular and _all_alike(sequences, length) else same_order(sequences)


def _all_alike(sequences: Sequence[Sequence[object]], length: int) -> bool:
    return len(sequences) > 1 and len({tuple(each[:length]) for each in sequences}) == 1


def reshuffled(one: Sequence[int], other: Sequence[int], delivered: int) -> int:
    """Count the samples that two readers share, if that shows that each read the whole stream.

    `delivered` is how many samples one of them had given when the stream ended.
    """
    ours, theirs = set(one), set(other)
    shared, repeats = len(ours & theirs), len(one) + len(other) - len(ours) - len(theirs)
    if shared < MIN_SHARED * (1 + repeats):
        return 0
    return shared if len(ours) * len(theirs) / shared <= POOL_SLACK * delivered else 0
