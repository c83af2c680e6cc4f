"""Remembers which line switched autograd's anomaly detection on."""

from __future__ import annotations

import linecache
import re
from types import FrameType
from typing import Any

from ...core.own_code import Site, frame_at, is_own, site_of
from ...core.probe_frames import is_ours

_FLAG = re.compile(r"[^#]*\bdetect_anomaly\s*=\s*(?!\s|False\b)")  # Lightning's


class Switch:
    def __init__(self) -> None:
        self.site: Site | None = None
        self.library = ""

    def thrown(self, frame: FrameType | None) -> None:
        while frame and is_ours(frame.f_code):
            frame = frame.f_back
        if frame is None:
            return
        module = "" if is_own(frame) else str(frame.f_globals.get("__name__"))
        if not module.startswith("torch."):  # the compiler uses it while it traces
            self.site, self.library = site_of(frame), module

    def describe(self) -> dict[str, Any]:
        site = self.site
        if site and "lightning" in self.library:
            site = _flag_near(site) or site
        return {"switched": frame_at(site), "library": self.library}


def _flag_near(fit: Site) -> Site | None:
    """The trainer switches it on in `fit`, but was told to where it was built."""
    lines = enumerate(linecache.getlines(fit.file), 1)
    found = [number for number, text in lines if _FLAG.match(text)]
    return Site(fit.file, min(found, key=lambda n: abs(n - fit.line)), "") if found else None
