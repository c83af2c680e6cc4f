"""Finds the job's objects among all of Python's."""

from __future__ import annotations

import gc
import itertools
from typing import Any


def instances(*kinds: type) -> list[list[Any]]:
    """A list for each kind. By type alone: `isinstance` would run a proxy's code."""
    families = [_family(kind) for kind in kinds]
    wanted = set().union(*families)
    everything = gc.get_objects()  # a million or so, which no loop in Python should go through
    is_wanted = map(wanted.__contains__, map(id, map(type, everything)))
    found = list(itertools.compress(everything, is_wanted))
    return [[thing for thing in found if id(type(thing)) in family] for family in families]


def _family(kind: type) -> set[int]:
    """By identity: a class with a metaclass may not be able to hash itself."""
    return {id(kind)}.union(*map(_family, type.__subclasses__(kind)))
