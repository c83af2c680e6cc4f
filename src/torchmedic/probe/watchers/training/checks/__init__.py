"""One file for each check. To add one, subclass `Check[TheFact]` in a new file here.

Its fact goes in schema/training.py. empty_layers.py is the shortest example. The checks are
called in no particular order.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from ..check import Check


def find_checks() -> list[type[Check[Any]]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f".{module.name}", __name__)
    return Check.__subclasses__()
