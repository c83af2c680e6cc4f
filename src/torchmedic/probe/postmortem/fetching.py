"""What a fetcher was doing when it raised. This runs in the process that was loading."""

from __future__ import annotations

import dis
import os
import traceback
from typing import Any

from torch.utils.data import get_worker_info

from ..core.batch_fields import Path, fields_of
from ..core.sample_cursor import cursors
from ..introspect import source
from . import Record
from .stack import Level, Stack

ABSENT = "missing"
LONGEST_PATH = 4096


def observe(error: BaseException, stack: Stack) -> Record | None:
    fetches = stack.within("torch.utils.data._utils.fetch", "fetch")
    if not fetches:
        return None
    level = fetches[0]
    fetcher, data = level.locals["self"], level.locals.get("data")
    cursor, worker = cursors.get(fetcher), get_worker_info()
    seen: Record = {"worker": worker and worker.id, "batch": cursor and cursor.batches}
    seen["error"] = signature(error)
    if "collate_fn" in level.record(False)["code"]:
        samples = data if fetcher.auto_collation else []
        return {**seen, "stage": "collate", **difference(samples, source.text_of(error))}
    inner = stack.levels[stack.levels.index(level) + 1 :]
    row = len(data) if type(data) is list else cursor and cursor.row
    if row is None and fetcher.auto_collation:
        row = _row(level.locals.get("possibly_batched_index"), inner)
    return {
        **seen,
        "stage": "sample",
        "row": row if fetcher.auto_collation else 0,
        "key": _key(inner),
        **file_read(error, inner),
    }


def signature(error: BaseException) -> list[str]:
    """Its type, the line that raised it and its message."""
    places = [f"{f.f_code.co_filename}:{n}" for f, n in traceback.walk_tb(error.__traceback__)]
    return [type(error).__name__, "".join(places[-1:]), source.text_of(error)[:LONGEST_PATH]]


def _row(indices: Any, inner: list[Level]) -> int | None:
    """The index being read is torch's loop variable, or the dataset's argument if never rebound."""
    for at, level in enumerate(inner[:2]):
        code = level.code
        if code.co_name == "<listcomp>" and level.module.startswith("torch.utils.data"):
            name = "idx"
        elif code.co_name == "__getitem__" and code.co_argcount == 2 and at == 0:
            name = code.co_varnames[1]
            stores = (op.argval for op in dis.get_instructions(code) if "STORE" in op.opname)
            if any(
                name == stored or name in (stored if type(stored) is tuple else ())
                for stored in stores
            ):
                return None
        else:
            continue
        index = level.locals.get(name, source.MISSING)
        return next((row for row, each in enumerate(indices or ()) if each is index), None)
    return None


def form(thing: Any) -> str:
    """What must be equal for things to be stacked."""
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


def difference(samples: Any, message: str) -> Record:
    """A field in which the samples differ, or one that cannot be stacked at all."""
    if type(samples) is not list:
        return {}
    if any(sample is None for sample in samples):
        return {"path": None, "forms": [form_at(sample, None) for sample in samples]}
    paths = dict.fromkeys(path for sample in samples for path, _ in fields_of(sample))
    columns = {path: [form_at(sample, path) for sample in samples] for path in paths or [()]}
    differing = [path for path, forms in columns.items() if len(set(forms)) > 1]
    # The job's own collate function may pad some fields. The message quotes the one that failed.
    differing.sort(key=lambda path: -sum(each in message for each in set(columns[path])))
    stackable = ("[", "a number", "a list", "a str", "a bytes")
    alien = [
        path for path, forms in columns.items() if forms and not forms[0].startswith(stackable)
    ]
    for path in (*differing, *alien):
        return {
            "path": [key if type(key) is int else str(key) for key in path],
            "forms": columns[path],
        }
    return {}


def _key(levels: list[Level]) -> str | None:
    for level in reversed(levels):
        for thing in level.locals.values():
            if type(thing) is dict and type(thing.get("__key__")) is str:
                return str(thing["__key__"])
    return None


def file_read(error: BaseException, levels: list[Level]) -> Record:
    if isinstance(error, OSError) and isinstance(error.filename, (str, os.PathLike)):
        return _measured(os.fspath(error.filename))
    for level in reversed(levels):
        things = [*level.locals.values(), source.attribute(level.locals.get("self"), "filename")]
        for thing in things:
            if type(thing).__module__ == "_io":
                thing = getattr(thing, "name", None)
            elif type(thing).__module__.startswith("pathlib"):
                thing = str(thing)
            if type(thing) is str and len(thing) < LONGEST_PATH and os.path.isfile(thing):
                return _measured(thing)
    return {}


def _measured(file: str) -> Record:
    return {"file": file, "file_bytes": os.path.getsize(file) if os.path.isfile(file) else None}
