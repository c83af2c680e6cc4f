"""Remembers which line switched autograd's anomaly detection on."""

from __future__ import annotations

from ...core import integration
from ...core.own_code import Site, is_own, site_of
from ...core.probe_frames import calling_frame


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
        if (site := self.site) is None:
            return None
        option = integration.ask(lambda it: it.line_of_option("detect_anomaly", self.library, site))
        return option or site
