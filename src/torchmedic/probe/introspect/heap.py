"""Finds the job's objects among all of Python's."""

from __future__ import annotations

import gc
import itertools
from typing import Any


def instances(*kinds: type) -> list[list[Any]]:
    """Return a list for each kind. It goes by type alone: `isinstance` would run a proxy's code."""
    families = [_subclass_ids(kind) for kind in kinds]
    wanted = set().union(*families)
    everything = gc.get_objects()  # a million or so, which no loop in Python should go through
    is_wanted = map(wanted.__contains__, map(id, map(type, everything)))
    found = list(itertools.compress(everything, is_wanted))
    return [[thing for thing in found if id(type(thing)) in family] for family in families]


def _subclass_ids(kind: type) -> set[int]:
    """The ids of the class and its subclasses: one with a metaclass may not be hashable."""
    return {id(kind)}.union(*map(_subclass_ids, type.__subclasses__(kind)))
