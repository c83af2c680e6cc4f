"""Notes about the job's objects, kept beside them so that no pickle or copy carries them."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SideTable(Generic[T]):
    """Keyed by identity: an object under construction may not be able to hash itself."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], T]] = {}

    def put(self, subject: object, note: T) -> None:
        forget: Any = functools.partial(self._notes.pop, id(subject))
        self._notes[id(subject)] = weakref.ref(subject, forget), note

    def get(self, subject: object) -> T | None:
        entry = self._notes.get(id(subject))
        return entry[1] if entry else None

    def notes(self) -> list[T]:
        return [note for _, note in list(self._notes.values())]

    def items(self) -> list[tuple[Any, T]]:
        found = [(reference(), note) for reference, note in list(self._notes.values())]
        return [(subject, note) for subject, note in found if subject is not None]

    def subjects(self) -> list[Any]:
        return [subject for subject, _ in self.items()]
