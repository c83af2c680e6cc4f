"""Whether two readers of a stream delivered the same samples, going by their digests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchmedic.probe.schema.duplicates import WorkerSamples

FEWEST_DISTINCT = 4  # fewer may be equal by chance, or be padding
FEWEST_PATTERNS = 24  # runs of four labels; a cycle or a sorted list has few
# Two readers that draw with replacement repeat themselves as often as each other, so this many
# shared samples and no repeats come about once in 65,000 times.
FEWEST_SHARED = 16
# The overlap gives the size of the pool that both read. This much more than one of them delivered
# still means that each read all of it, since the figure is an estimate.
POOL_SLACK = 1.5


def in_step(sequences: Sequence[Sequence[object]]) -> int:
    """How many items all of them have alike from the start, if all are, and the items vary."""
    length = min(map(len, sequences), default=0)
    first = sequences[0][:length] if length else ()
    varied = len(set(first)) >= max(FEWEST_DISTINCT, length / 2) and None not in first
    return length if varied and _all_alike(sequences, length) else 0


def labels_in_step(readers: Sequence[WorkerSamples]) -> int:
    """The same for labels alone, which a random transform leaves as they are."""
    sequences = [reader.marks for reader in readers]
    length = min(map(len, sequences), default=0)
    first = sequences[0][:length] if length else ()
    patterns = {first[n : n + 4] for n in range(length - 3)}
    changes = sum(one != other for one, other in itertools.pairwise(first))
    irregular = len(patterns) >= max(FEWEST_PATTERNS, 2 * len(set(first))) and 3 * changes > length
    return length if irregular and _all_alike(sequences, length) else in_step(sequences)


def _all_alike(sequences: Sequence[Sequence[object]], length: int) -> bool:
    return len(sequences) > 1 and len({tuple(each[:length]) for each in sequences}) == 1


def reshuffled(one: Sequence[int], other: Sequence[int], delivered: int) -> int:
    """How many samples two readers share, if that shows each to have read a whole stream.

    `delivered` is how many samples one of them had given when the stream ended.
    """
    ours, theirs = set(one), set(other)
    shared, repeats = len(ours & theirs), len(one) + len(other) - len(ours) - len(theirs)
    if shared < FEWEST_SHARED * (1 + repeats):
        return 0
    return shared if len(ours) * len(theirs) / shared <= POOL_SLACK * delivered else 0
