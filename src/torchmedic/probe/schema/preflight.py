"""What `check` finds as it reads a loader's dataset."""

from __future__ import annotations

from typing import Literal

from .base import Fact, Frame
from .error_context import ErrorContext, Loader
from .errors import Raised
from .record import Record

# reading: the job was ended meanwhile. error: the dataset or its sampler raised, and could not go
# on. gone: the job had closed or deleted its data before the scan.
Ending = Literal["whole", "budget", "error", "gone", "reading"]

# fatal: it kills its worker. lone: an epoch ends with a batch of one, which BatchNorm refuses.
BadSampleKind = Literal[
    "label", "embedding", "index", "position", "probability", "non-finite",
    "load", "fatal", "stuck", "collate", "lone",
]  # fmt: skip


class BadSampleGroup(Record):
    """One way in which samples of one dataset are bad."""

    kind: BadSampleKind
    context: ErrorContext  # as if the job had failed on them; `bad_samples` lists them
    samples: int = 0  # how many there are
    batches: int = 0  # bad ones; for a limit, only those in which no sample was to blame
    site: Frame | None = None  # the line that would meet them
    field: str = ""
    values: tuple[int | float | str, ...] = ()
    taken_by: str = ""  # the operation, where it is not the usual one
    error: Raised | None = None  # the first one that loading or collating raised
    epoch: int | None = None  # the samples in an epoch that ends with a batch of one
    guard: Frame | None = None  # a branch by which the job may deal with them itself
    assumed: bool = False  # the limit was learnt from another loader's batches
    met_in_training: bool = False  # one of the first steps met such a sample
    computed: bool = False  # the loop works on the field first, and may make the values itself
    as_labels: bool = False  # the same tokens are out of range as labels too


class ScannedLoader(Fact, file="scans"):
    """One process's scan of one loader's dataset. Without `loader`, it had none."""

    loader: Loader | None = None
    trained: bool = False
    read: int = 0
    total: int | None = None  # in this process's part
    parts: int = 1  # the ranks that share the dataset out
    read_all_parts: bool = False  # it failed, and so read the other ranks' parts as well
    seconds: float = 0.0
    ending: Ending = "reading"
    tested: tuple[str, ...] = ()  # kinds of bad samples that were looked for
    bad_groups: tuple[BadSampleGroup, ...] = ()


class BadSamplesFound(Fact, file="bad_groups"):
    """A scan found bad samples of this kind.

    Claims cite this, since ranking takes two that cite one fact for two accounts of one fault.
    """

    kind: BadSampleKind
