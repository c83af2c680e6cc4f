"""The first samples and random numbers of a job's loader workers and ranks."""

from __future__ import annotations

from .base import Fact, Frame
from .error_context import Loader
from .record import Record


class GeneratorDraws(Record):
    """A random generator that changed while a worker made its first batch."""

    name: str  # "Photos.rng", "numpy.random"
    start: int  # a digest of its state, after `worker_init_fn`
    after: int  # and after that batch
    continued: bool = False  # it was only drawn from, not seeded anew
    again: bool = False  # it changed in the second batch too
    augments: bool = False  # it belongs to a transform, or to code that draws noise
    is_global: bool = False
    made: Frame | None = None


class WorkerSamples(Record):
    """The first samples of a loader's worker or, without workers, of the process itself."""

    worker: int
    samples: int = 0  # that it had delivered, counting every batch as full
    rows: tuple[int, ...] = ()  # digests of a stream's first samples
    marks: tuple[int, ...] = ()  # the same, of their labels, ids and texts alone
    indices: int | None = None  # a digest of its first batch's
    draws: tuple[GeneratorDraws, ...] = ()


class EpochStart(Fact, file="epochs"):
    """What the workers of one loader delivered at the start of one epoch."""

    launch: str = ""
    loader: Loader
    name: int  # the same for this loader's other epochs in this process
    epoch: int
    trained: bool = False
    exhausted: bool = False  # a stream came to its own end
    initialiser: Frame | None = None  # its `worker_init_fn`
    may_split: bool = False  # there is code that could give each worker a part
    readers: tuple[WorkerSamples, ...] = ()  # the first few


class FirstInputs(Fact, file="inputs"):
    """What one rank's copy of a model that DDP wraps was first trained on."""

    launch: str = ""
    group: tuple[int, ...]  # the ranks that average its gradients
    inputs: tuple[int | None, ...] = ()  # a digest for each forward pass
    losses: tuple[float, ...] = ()
    has_dropout: bool = False
    forward: Frame | None = None
    loader: Loader | None = None
