"""Tells a running frame of the user's from a library's."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import OWN_PACKAGES
from .side_table import SideTable
from .watcher import HOME

# Libraries even when they run from a checkout.
_FRAMEWORKS = {"torch", "transformers", "accelerate", "lightning", "pytorch_lightning", "datasets"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCHMEDIC = os.path.dirname(os.path.dirname(HOME)) + os.sep
_OWN = tuple(f"{name}." for name in os.environ.get(OWN_PACKAGES, "").split(",") if name)

_verdicts: dict[str, bool] = {}


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class Births:
    """Where the job's objects were built, kept only where one probe hands over to the next."""

    def __init__(self) -> None:
        self.table: SideTable[Site | None] | None = None
        self.adopting = False  # the objects at hand are older than this probe


births = Births()


def is_own(frame: FrameType) -> bool:
    return is_own_file(frame.f_code.co_filename, frame.f_globals.get("__name__"))


def own_lines(frame: FrameType | None) -> list[tuple[str, int]]:
    """The file and line of each of the user's frames, from this one outwards."""
    lines = []
    while frame:
        if is_own(frame):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def is_own_file(file: str, module: object = None) -> bool:
    if file.startswith("<"):
        return module == "__main__"
    if file not in _verdicts:
        _verdicts[file] = _judge(file, str(module))
    return _verdicts[file]


def _judge(file: str, module: str) -> bool:
    if f"{module}.".startswith(_OWN):
        return True
    if "-packages" + os.sep in file:
        return any(os.sep + name.replace(".", os.sep) in file for name in _OWN)
    if file.startswith((_STANDARD_LIBRARY, _TORCH, _TORCHMEDIC)) or "torchinductor_" in file:
        return False
    if not file.endswith(".py"):  # a console script such as torchrun, or an extension's source
        return module == "__main__" and os.path.basename(os.path.dirname(file)) != "bin"
    package = module.partition(".")[0]
    # Projects have a `datasets` of their own too; only a distribution states its version.
    return not (package in _FRAMEWORKS and "__version__" in vars(sys.modules.get(package, os)))


def builder_of(made: object) -> Site | None:
    """The user's line that is constructing `made`, above the constructors of its own classes."""
    if births.table is None:
        return _builder_on_stack(made)
    if births.adopting:
        return births.table.get(made)
    site = _builder_on_stack(made)
    births.table.put(made, site)
    return site


def _builder_on_stack(made: object) -> Site | None:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if is_own(frame) and not _constructs(frame, made):
            return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return None


def _constructs(frame: FrameType, made: object) -> bool:
    # Reading f_locals would keep the frame's variables alive, so go by the code alone.
    return frame.f_code.co_name == "__init__" and any(
        getattr(vars(kind).get("__init__"), "__code__", None) is frame.f_code
        for kind in type(made).__mro__
    )


def site_of(frame: FrameType | None) -> Site | None:
    """The nearest line of the user's, from this frame outwards."""
    while frame and not is_own(frame):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def frame_at(site: Site | None) -> dict[str, Any] | None:
    if site is None:
        return None
    return {**site._asdict(), "code": linecache.getline(site.file, site.line).strip(), "own": True}
