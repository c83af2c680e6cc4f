"""What the probe measured where an exception was raised. A log has none of it."""

from __future__ import annotations

from typing import Literal

from .base import Frame, Layer, Value
from .record import Record

SampleId = int | str  # an index into the underlying dataset, or a key
RangeKind = Literal["label", "embedding", "position", "index", "probability"]
LoadStage = Literal["sample", "collate", "idle"]


class FieldStats(Record):
    """One field's values over many samples."""

    samples: int
    low: float
    high: float
    distinct: int
    bad_samples: int
    whole_dataset: bool = False


class OutOfRange(Record):
    """Values that lie outside the range that an operation takes."""

    kind: RangeKind
    operand: Value
    limit: int  # the number of classes, rows or positions; 1 for a probability
    values: tuple[int | float | str, ...] = ()  # a few distinct offenders; "nan" for NaN
    count: int = 0  # offending elements
    low: int | float | None = None
    high: int | float | None = None
    layer: Layer | None = None  # the table, or the layer that sets the number of classes
    first_position: int = 0  # RoBERTa counts positions from 2
    length: int | None = None  # of the sequence that did not fit
    field: str | None = None  # where the batch holds the offenders: "labels", "[1]"
    column: int | None = None  # the operand is this column of that field
    shift: int = 0  # what the code adds to that field; `seen` counts it in
    table: str | None = None  # without a loader: the variable whose rows are the samples
    seen: FieldStats | None = None
    others: tuple[SampleId, ...] = ()  # offenders outside the failing batch
    loads_clean: bool = False  # loaded again, the batch's samples hold no offender
    inferred: bool = False  # found in a recent batch after the device failed, not seen refused
    site: Frame | None = None  # then, the line that presumably took it
    tokens: tuple[str, ...] = ()  # the offenders' text, where a tokenizer was at hand
    vocabulary: int | None = None  # that tokenizer's length


class Loader(Record):
    dataset: str  # the underlying dataset's class
    iterable: bool = False
    length: int | None = None  # samples that the loader draws from
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    built: Frame | None = None
    getter: Frame | None = None  # the dataset's `__getitem__` or `__iter__`


class Batch(Record):
    loader: Loader
    number: int  # within its epoch and its worker, from 0
    size: int | None = None
    samples: tuple[SampleId, ...] = ()
    fields: tuple[Value, ...] = ()
    usual: tuple[Value, ...] = ()  # the fields that had another shape in all the batches before


class CollateDifference(Record):
    """How samples that would not collate differ."""

    field: str
    usual: str  # "[3, 24, 24]", "None"
    usual_count: int
    odd: tuple[str, ...]  # the other forms, commonest first
    compared: int


class ReloadResult(Record):
    """What happened when a suspect sample was loaded again in a child process."""

    result: Literal["loads", "raises", "dies", "hangs", "grows"]
    seconds: float = 0.0
    others_tried: int = 0
    others_failed: int = 0


class LoadFailure(Record):
    """What a loader was doing when it raised, or when its worker died."""

    stage: LoadStage
    sample: SampleId | None = None
    worker: int | None = None
    file: str | None = None  # the file that was being read
    file_bytes: int | None = None
    difference: CollateDifference | None = None
    reloaded: ReloadResult | None = None
    worker_died: bool = False
    exit_status: int | None = None  # of that worker; negative for a signal
    frames: tuple[Frame, ...] = ()  # where a crashed worker stood
    cpu_limit: int | None = None  # the worker's RLIMIT_CPU in seconds, if it has one


class CarriedTensor(Record):
    """A variable that still points into a graph which an earlier backward has freed."""

    name: str
    frame: Frame  # where it is assigned
    # carried: assigned in each step from its old value. outside: computed before the loop.
    # shared: it also fed `other_backward` in this step.
    how: Literal["carried", "outside", "shared"]
    other_backward: Frame | None = None
    is_sequence: bool = False


class GraphCut(Record):
    """Where the way from the parameters to the loss leaves the graph."""

    by: str  # "detach", "argmax", "no_grad"
    frame: Frame


class CheckedBatches(Record):
    """After a device failed, these fields of the recent batches were all within their limits."""

    batches: int
    fields: tuple[str, ...]


class DdpReduction(Record):
    """The parameters that an error of DDP's is about."""

    names: tuple[str, ...]
    managed: int  # how many DDP has in all
    layers: tuple[Layer, ...] = ()  # the largest modules that they make up
    frozen: bool = False  # since the model was wrapped
    replaced: bool = False  # since the model was wrapped
    wrapped: Frame | None = None
    finds_unused: bool = False


class ErrorContext(Record):
    layers: tuple[Layer, ...] = ()  # the modules being called, outermost first
    empty_layers: tuple[Layer, ...] = ()  # the model's layers with a weight of no elements
    out_of_range: OutOfRange | None = None
    batch: Batch | None = None  # the batch in use or being made
    loading: LoadFailure | None = None
    bad_samples: tuple[SampleId, ...] = ()  # the samples that are confirmed to be bad
    carried: tuple[CarriedTensor, ...] = ()
    cut: GraphCut | None = None
    checked: CheckedBatches | None = None
    reduction: DdpReduction | None = None
    grad_enabled: bool | None = None
    parameters: int | None = None  # of the models in reach of the failing line
    trainable: int | None = None
