"""Notes about the job's objects, kept beside them so that no pickle or copy carries them."""

from __future__ import annotations

import functools
import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class SideTable(Generic[T]):
    """Keyed by identity: an object under construction may not be able to hash itself."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[object, T]] = {}

    def put(self, subject: object, note: T) -> None:
        forget = functools.partial(self._notes.pop, id(subject))
        self._notes[id(subject)] = weakref.ref(subject, forget), note

    def get(self, subject: object) -> T | None:
        entry = self._notes.get(id(subject))
        return entry[1] if entry else None

    def notes(self) -> list[T]:
        return [note for _, note in list(self._notes.values())]
