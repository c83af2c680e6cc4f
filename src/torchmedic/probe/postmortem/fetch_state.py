"""What a fetcher was doing when it raised. This runs in the process that was loading."""

from __future__ import annotations

import os
import traceback
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from ..core.batch_fields import Path, fields_of
from ..core.sample_cursor import SampleCursors
from ..introspect import source
from ..introspect.frame_locals import lines_assigning
from ..schema.error_context import LoadFailure
from ..schema.record import Record
from .stack import Stack, StackFrame

ABSENT = "missing"
MAX_CHARACTERS = 4096  # of a path or a message

Signature = tuple[str, str, str]  # an error's type, the line that raised it and its message


class FetchState(Record):
    failure: LoadFailure
    error: Signature
    batch: int | None  # its number among this worker's
    row: int | None = None  # of the sample that was being loaded
    key: str | None = None  # that sample's, in a webdataset
    path: Path | None = None  # of the field that would not collate
    forms: tuple[str, ...] = ()  # of that field in each sample


def fetch_state(error: BaseException, stack: Stack) -> FetchState | None:
    """Returns None if the error did not come from a fetcher."""
    if not (fetches := stack.within("torch.utils.data._utils.fetch", "fetch")):
        return None
    frame, info = fetches[0], get_worker_info()
    fetcher, data = frame.locals["self"], frame.locals.get("data")
    cursor, worker = SampleCursors.current().by_fetcher.get(fetcher), info.id if info else None
    state = FetchState(
        failure=LoadFailure(stage="collate", worker=worker),
        error=signature(error),
        batch=cursor.batches if cursor else None,
    )
    if "collate_fn" in frame.record(with_values=False).code:
        path, forms = odd_field(data if fetcher.auto_collation else [], source.text_of(error))
        return replace(state, path=path, forms=forms)
    inner = stack.frames[stack.frames.index(frame) + 1 :]
    row = len(data) if type(data) is list else cursor.row if cursor else None
    if not fetcher.auto_collation:
        row = 0
    elif row is None:
        row = _row(frame.locals.get("possibly_batched_index"), inner)
    failure = replace(sample_failure(error, inner), worker=worker)
    return replace(state, failure=failure, row=row, key=_sample_key(inner))


def signature(error: BaseException) -> Signature:
    places = [f"{f.f_code.co_filename}:{n}" for f, n in traceback.walk_tb(error.__traceback__)]
    return type(error).__name__, "".join(places[-1:]), source.text_of(error)[:MAX_CHARACTERS]


def _row(indices: Any, inner: list[StackFrame]) -> int | None:
    """The index being read is torch's loop variable, or the dataset's argument if never rebound."""
    for at, frame in enumerate(inner[:2]):
        code = frame.code
        if code.co_name == "<listcomp>" and frame.module.startswith("torch.utils.data"):
            name = "idx"
        elif code.co_name == "__getitem__" and code.co_argcount == 2 and at == 0:
            name = code.co_varnames[1]
            if lines_assigning(code, name):
                return None
        else:
            continue
        index = frame.locals.get(name, source.MISSING)
        return next((row for row, each in enumerate(indices or ()) if each is index), None)
    return None


def form(thing: Any) -> str:
    """Its shape, length or type in words: what must be equal for samples to be stacked."""
    if thing is source.MISSING:
        return ABSENT
    if hasattr(type(thing), "shape"):
        return str(list(thing.shape)) if len(thing.shape) else "a number"
    if isinstance(thing, (list, tuple)):
        return f"a list of {len(thing)}"
    if isinstance(thing, (int, float)):
        return "a number"
    kind = type(thing).__name__
    return "None" if thing is None else f"{'an' if kind[0] in 'AEIOaeio' else 'a'} {kind}"


def form_at(sample: Any, path: Path | None) -> str:
    """Without a path, only whether there is a sample at all."""
    if sample is None or path is None:
        return "None" if sample is None else "a sample"
    return form(dict(fields_of(sample)).get(path, source.MISSING))


def odd_field(samples: Any, message: str) -> tuple[Path | None, tuple[str, ...]]:
    """A field in which the samples differ or that cannot be stacked, and its form in each."""
    if type(samples) is not list:
        return None, ()
    if any(sample is None for sample in samples):
        return None, tuple(form_at(sample, None) for sample in samples)
    paths = dict.fromkeys(path for sample in samples for path, _ in fields_of(sample))
    columns = {path: [form_at(sample, path) for sample in samples] for path in paths or [()]}
    differing = [path for path, forms in columns.items() if len(set(forms)) > 1]
    # The job's own collate function may pad some fields. The message quotes the one that failed.
    differing.sort(key=lambda path: -sum(each in message for each in set(columns[path])))
    stackable = ("[", "a number", "a list", "a str", "a bytes")
    unfit = [p for p, forms in columns.items() if forms and not forms[0].startswith(stackable)]
    for path in (*differing, *unfit):
        return tuple(key if type(key) is int else str(key) for key in path), tuple(columns[path])
    return None, ()


def _sample_key(frames: list[StackFrame]) -> str | None:
    """By the convention of tar shards, a sample is a dict with a `__key__`."""
    for frame in reversed(frames):
        for thing in frame.locals.values():
            if type(thing) is dict and type(thing.get("__key__")) is str:
                return str(thing["__key__"])
    return None


def sample_failure(error: BaseException, frames: list[StackFrame]) -> LoadFailure:
    """The failure to load a sample, with the file that was being read."""
    file = _file_being_read(error, frames)
    size = os.path.getsize(file) if file and os.path.isfile(file) else None
    return LoadFailure(stage="sample", file=file, file_bytes=size)


def _file_being_read(error: BaseException, frames: list[StackFrame]) -> str | None:
    if isinstance(error, OSError) and isinstance(error.filename, (str, os.PathLike)):
        return os.fspath(error.filename)
    for frame in reversed(frames):
        things = [*frame.locals.values(), source.attribute(frame.locals.get("self"), "filename")]
        for thing in things:
            if type(thing).__module__ == "_io":
                thing = getattr(thing, "name", None)
            elif type(thing).__module__.startswith("pathlib"):
                thing = str(thing)
            if type(thing) is str and len(thing) < MAX_CHARACTERS and os.path.isfile(thing):
                return thing
    return None
