"""Reads back what `to_json` wrote, for the probe, which cannot count on msgspec."""

from __future__ import annotations

import json
from dataclasses import is_dataclass
from typing import Any, TypeVar, get_args, get_type_hints

from .record import Record

R = TypeVar("R", bound=Record)


def from_json(kind: type[R], text: str) -> R:
    """It validates nothing, so the text must come from another process of the probe."""
    record: R = _built(kind, json.loads(text))
    return record


def _built(hint: Any, data: Any) -> Any:
    if isinstance(data, list):
        return tuple(_built(hint, each) for each in data)
    if not isinstance(data, dict):
        return data
    kind = _record_class(hint)
    hints = get_type_hints(kind)
    return kind(**{name: _built(hints[name], value) for name, value in data.items()})


def _record_class(hint: Any) -> Any:
    """The class within a hint such as `tuple[Frame, ...] | None`."""
    inner = filter(None, map(_record_class, get_args(hint)))
    return hint if is_dataclass(hint) else next(inner, None)
