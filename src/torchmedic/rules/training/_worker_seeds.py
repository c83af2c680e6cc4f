"""Finds loader workers that draw the same random numbers as each other, or in every epoch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.model import wording
from torchmedic.model.findings import Place
from torchmedic.probe.schema.duplicates import EpochStart, GeneratorDraws, WorkerSamples
from torchmedic.probe.schema.error_context import Loader

FRESH_SEED = "`torch.initial_seed() % 2**32`, which differs for each worker and epoch"


def all_workers(loader: Loader) -> str:
    return f"{'both' if loader.workers == 2 else f'all {loader.workers}'} loader workers"


def loader_place(loader: Loader | None) -> Place | None:
    if loader is None:
        return None
    workers = f" with {wording.count(loader.workers, 'worker')}" if loader.workers else ""
    return place(loader.built, f"the loader is built here{workers}")


def shared_generator(readers: Sequence[WorkerSamples]) -> GeneratorDraws | None:
    """Find a generator from which all these workers drew the same numbers."""
    for ours in readers[0].draws if len(readers) > 1 else ():
        theirs = (
            any(
                (each.name, each.start) == (ours.name, ours.start)
                and (each.after == ours.after or (each.continued and ours.continued))
                for each in reader.draws
            )
            for reader in readers[1:]
            if reader.samples
        )
        if (answers := list(theirs)) and all(answers):
            return ours
    return None


def _affects_samples(epoch: EpochStart, drawn: GeneratorDraws | None) -> bool:
    """Whether the draws change the samples. A stream's workers must shuffle alike to split it."""
    if drawn is None or not epoch.trained:
        return False
    return not epoch.loader.iterable or (drawn.again and (drawn.augments or drawn.is_global))


def between_workers(epoch: EpochStart) -> Claim | None:
    drawn = shared_generator(epoch.readers)
    if drawn is None or not _affects_samples(epoch, drawn):
        return None
    title = f"{all_workers(epoch.loader)} draw the same numbers from `{drawn.name}`"
    effect = "So consecutive batches get the same augmentations."
    return _seed_claim(epoch, drawn, title, effect, harmful=True)


def between_epochs(epochs: list[EpochStart]) -> Iterator[Claim]:
    firsts = {(e.launch, e.origin.ranks, e.name): e for e in epochs if e.epoch == 0 and e.trained}
    for epoch in epochs:
        first = firsts.get((epoch.launch, epoch.origin.ranks, epoch.name))
        if first is None or first is epoch or not (first.readers and epoch.readers):
            continue
        before, now = first.readers[0], epoch.readers[0]
        drawn = shared_generator([before, now])
        # A generator that is seeded anew for each sample is meant to repeat.
        unintended = drawn and (drawn.continued or before.indices != now.indices)
        if drawn and unintended and _affects_samples(epoch, drawn):
            same_order = now.indices is not None and before.indices == now.indices
            effect = (
                "The order is the same too, so each sample gets the same augmentation every time."
                if same_order
                else "The order changes, so the same numbers go to other samples in each epoch."
                if now.indices is not None
                else ""
            )
            title = f"the loader's workers draw the same numbers from `{drawn.name}` in each epoch"
            yield _seed_claim(epoch, drawn, title, effect, harmful=same_order)


def _seed_claim(
    epoch: EpochStart, drawn: GeneratorDraws, title: str, effect: str, harmful: bool
) -> Claim:
    seeded = epoch.initialiser if drawn.is_global else None
    if drawn.is_global:
        why = "torch gives it a fresh seed in each worker, and `worker_init_fn` replaces that."
        fix = f"Take out that seeding, or seed with {FRESH_SEED}."
    else:
        why = "Each new worker starts with a copy of it, and its state is the same every time."
        fix = (
            "Draw from the global generator, which torch seeds, or make this one anew in a"
            f" `worker_init_fn`, on `get_worker_info().dataset`, with {FRESH_SEED}."
        )
    return claim(
        epoch,
        title=title,
        explanation=[why, effect],
        fix=[fix],
        severity="warning" if harmful else "note",
        confidence="likely" if epoch.loader.iterable else "confirmed",
        at=seeded or drawn.made or epoch.loader.built,
        related=[
            None if seeded else place(epoch.initialiser, "the workers start with this"),
            place(epoch.loader.getter, "the samples are made here"),
            loader_place(epoch.loader),
        ],
        ranks=(),
    )
