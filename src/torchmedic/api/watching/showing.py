"""Shows a diagnosis where the code runs: under its cell, or on standard error."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from torchmedic.api.watching.naming import is_inside_a_cell, shell, with_cell_names
from torchmedic.model.findings import Diagnosis
from torchmedic.reports import terminal


def bundle(diagnosis: Diagnosis, report: str | None = None) -> dict[str, str]:
    """For IPython, which picks the form that its front end can show."""
    from torchmedic.reports.html import as_fragment

    diagnosis = with_cell_names(diagnosis)
    return {
        "text/plain": terminal.render(diagnosis, report=report).rstrip("\n"),
        "text/html": as_fragment(diagnosis) + _report_line(report),
    }


def show(diagnosis: Diagnosis, report: str | None = None) -> None:
    if running := shell():
        running.display_pub.publish(bundle(diagnosis, report), metadata={})
    elif sys.stderr:
        with contextlib.suppress(OSError, ValueError):  # nobody reads it, or it is closed
            terminal.write(diagnosis, sys.stderr, report)


def print_note(text: str) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            print(f"torchmedic: {text}", file=sys.stderr)


def show_below_traceback(diagnosis: Diagnosis, report: str | None) -> None:
    """An exception is on its way up, and IPython prints it when the cell ends."""
    running = shell()
    if not (running and is_inside_a_cell()):
        return show(diagnosis, report)

    def cell_ended(*_: Any) -> None:
        if not is_inside_a_cell():  # `%%capture` runs a cell inside its own
            running.events.unregister("post_execute", cell_ended)
            show(diagnosis, report)

    running.events.register("post_execute", cell_ended)
    return None


def _report_line(report: str | None) -> str:
    import html

    from torchmedic.reports.phrases import relative

    return f"<p>Report: <code>{html.escape(relative(report))}</code></p>" if report else ""
