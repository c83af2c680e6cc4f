"""Many shards were missing from the node's cache, and came over the network.

Run `acme prefetch DATASET` in the job's script, before training starts.
"""

from torchmedic.rules import claim, rule

MIN_MISSES = 3  # a few misses are normal while the cache fills


@rule("acme-cold-cache", anchors=("acme-store: cache miss",))
def diagnose(evidence):
    misses = [line for line, _ in evidence.lines("acme-store: cache miss")]
    if len(misses) >= MIN_MISSES:
        yield claim(
            *misses,
            title=f"{len(misses)} shards were not in the node's cache",
            explanation=["Each one came over the network while the GPU waited."],
            fix=["Run `acme prefetch DATASET` before training."],
            severity="warning",
        )
