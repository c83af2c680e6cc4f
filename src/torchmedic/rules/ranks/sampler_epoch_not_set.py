"""Every epoch trained on the same batches in the same order, though the sampler should shuffle.

`DistributedSampler` shuffles with its seed plus an epoch number, so that all ranks agree on the
order. It does not count epochs by itself. Without `sampler.set_epoch(epoch)` before each epoch,
each rank gets the same samples in the same batches every time, and the samples that `drop_last`
leaves out are never seen.

torchmedic reports this only after it has seen two epochs train with the same seed and number. A
sampler with `shuffle=False`, with an `__iter__` of its own, or for an evaluation is left alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.probe.schema.replicas import RepeatedOrder
from torchmedic.rules import Claim, Evidence, claim, place, rule


@rule("sampler-epoch-not-set", outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    if every := evidence.of(RepeatedOrder):
        seen = max(every, key=lambda each: each.epochs)
        yield claim(
            seen,
            title=f"{seen.epochs:,} epochs trained on the same batches in the same order",
            explanation=[
                "`DistributedSampler` shuffles by its seed and the number last given to "
                f"`set_epoch`, which stayed {'the same' if seen.epoch is None else seen.epoch}.",
                "So each rank keeps the same samples, with the same neighbours in each batch.",
            ],
            fix=["Call `sampler.set_epoch(epoch)` on every rank before each pass over the loader."],
            severity="warning",
            at=seen.loop or seen.built,
            label="gets the same order each time",
            related=[place(seen.built, "the sampler is built here")],
            step=seen.step,
            ranks=(),
        )
