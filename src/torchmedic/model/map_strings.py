"""Applies a function to every string in nested facts or findings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torchmedic.probe.schema.record import Record

T = TypeVar("T")
Change = Callable[[str, str], str]  # from a field's name and its text to the new text


def map_strings(data: T, change: Change) -> T:
    changed: T = _map(data, "", change)
    return changed


def _map(value: Any, field: str, change: Change) -> Any:
    if isinstance(value, str):
        return change(field, value)
    if isinstance(value, Record):
        old = vars(value)
        new = {name: _map(each, name, change) for name, each in old.items()}
        if new.get("span") and new.get("code") != old.get("code"):
            new["span"] = _shift(new["span"], old["code"], new["code"], change)
        # Always a new one: a decoded record lacks its default fields, and would in report.json too.
        return type(value)(**new)
    if isinstance(value, dict):
        return {key: _map(each, field, change) for key, each in value.items()}
    if hasattr(value, "_fields"):
        return value._make(_map(getattr(value, name), name, change) for name in value._fields)
    if isinstance(value, (tuple, list)):
        return type(value)(_map(each, field, change) for each in value)
    return value


def _shift(span: tuple[int, int], old: str, new: str, change: Change) -> tuple[int, int] | None:
    """Returns the columns of the same expression in the changed source line."""
    before, after = change("code", old[: span[0]]), change("code", old[span[1] :])
    is_found = new.startswith(before) and new.endswith(after) and len(before + after) < len(new)
    return (len(before), len(new) - len(after)) if is_found else None
