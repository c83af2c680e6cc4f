"""Changes every piece of text in facts or findings, however deep it lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torchmedic.probe.schema.record import Record

T = TypeVar("T")
Change = Callable[[str, str], str]  # from a field's name and its text to the new text


def with_texts(data: T, change: Change) -> T:
    changed: T = _changed(data, "", change)
    return changed


def _changed(value: Any, field: str, change: Change) -> Any:
    if isinstance(value, str):
        return change(field, value)
    if isinstance(value, Record):
        old = vars(value)
        new = {name: _changed(each, name, change) for name, each in old.items()}
        if new.get("span") and new.get("code") != old.get("code"):
            new["span"] = _moved(new["span"], old["code"], new["code"], change)
        return type(value)(**new)
    if isinstance(value, dict):
        return {key: _changed(each, field, change) for key, each in value.items()}
    if hasattr(value, "_fields"):
        return value._make(_changed(getattr(value, name), name, change) for name in value._fields)
    if isinstance(value, (tuple, list)):
        return type(value)(_changed(each, field, change) for each in value)
    return value


def _moved(span: tuple[int, int], old: str, new: str, change: Change) -> tuple[int, int] | None:
    """The same expression's columns in the changed line."""
    before, after = change("code", old[: span[0]]), change("code", old[span[1] :])
    is_found = new.startswith(before) and new.endswith(after) and len(before + after) < len(new)
    return (len(before), len(new) - len(after)) if is_found else None
