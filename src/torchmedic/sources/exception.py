"""An exception object in this process, as evidence."""

from __future__ import annotations

import io
import sys
import traceback

from torchmedic.model.evidence import Evidence
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.text import read_log


def read_exception(error: BaseException, options: ReadOptions) -> Evidence:
    # A worker's error arrives as text, with its frames in the message.
    if "torch" in sys.modules and "Original Traceback" not in str(error):
        from torchmedic.probe.postmortem.report import describe

        return Evidence([describe(error)])
    text = "".join(traceback.format_exception(error)).encode(errors="replace")
    if error.__traceback__ is None:
        text = b"Traceback (most recent call last):\n" + text
    return read_log(io.BytesIO(text), "exception", options)
