"""Remembers which line switched autograd's anomaly detection on."""

from __future__ import annotations

import linecache
import re

from ...core.own_code import Site, is_own, site_of
from ...core.probe_frames import calling_frame

_LIGHTNING_FLAG = re.compile(r"[^#]*\bdetect_anomaly\s*=\s*(?!\s|False\b)")


class AnomalySwitch:
    def __init__(self) -> None:
        self.site: Site | None = None
        self.library = ""  # the module that switched it on, if the user's line did not

    def note_caller(self) -> None:
        if frame := calling_frame():
            module = "" if is_own(frame) else str(frame.f_globals.get("__name__"))
            if not module.startswith("torch."):  # the compiler uses it while it traces
                self.site, self.library = site_of(frame), module

    def responsible_line(self) -> Site | None:
        return self.site and (_lightning_flag(self.library, self.site) or self.site)


def _lightning_flag(library: str, fit: Site) -> Site | None:
    """Lightning switches it on in `fit`, but was told to where the trainer was built."""
    lines = linecache.getlines(fit.file) if "lightning" in library else []
    found = [number for number, text in enumerate(lines, 1) if _LIGHTNING_FLAG.match(text)]
    return Site(fit.file, min(found, key=lambda n: abs(n - fit.line)), "") if found else None
