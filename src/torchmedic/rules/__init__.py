"""Facts to findings. Each file in a group's folder is one diagnosis, or a `_private` helper."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re

from torchmedic.rules.rule import Rule


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    """Every rule, found by its file: there is no table to keep."""
    found = []
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        if re.fullmatch(r"\w+\.[a-z]\w*", module.name.removeprefix(f"{__name__}.")):
            found.append(importlib.import_module(module.name).diagnose)
    return tuple(found)
