"""Show what a job is doing now, from another terminal or a login node."""

from __future__ import annotations

import argparse
import sys
import time

from torchmedic.reports.safe_text import write_text

WATCH_SECONDS, REPORT_SECONDS = 2.0, 30.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def configure(parser: argparse.ArgumentParser) -> None:
    which = "a run folder (default: the latest run that is running, or else the latest)"
    parser.add_argument("folder", nargs="?", metavar="RUN_DIR", help=which)
    parser.add_argument("--format", choices=["text", "json"], default="text")
    parser.add_argument("--watch", action="store_true", help="show it again until the job ends")


def execute(arguments: argparse.Namespace) -> int:
    import json

    import msgspec

    from torchmedic.api.status import find, status_of
    from torchmedic.reports.status_table import BARS, as_text
    from torchmedic.reports.terminal import width_of

    run, out = find(arguments.folder), sys.stdout
    while True:
        began, status = time.monotonic(), status_of(run)
        if arguments.format == "json":
            text = json.dumps(msgspec.to_builtins(status), indent=None if arguments.watch else 2)
            out.write(text + "\n")
        else:
            has_bars = bool(BARS.encode(out.encoding, "ignore"))
            text = as_text(status, width_of(out), has_bars)
            if arguments.watch:
                text = _CLEAR_SCREEN + text if out.isatty() else text + "\n"
            write_text(text, out)
        out.flush()
        is_awaited = status.state == "ended" and not status.outcome  # the report follows the end
        goes_on = status.state == "running" or (is_awaited and status.age_seconds < REPORT_SECONDS)
        if not (arguments.watch and goes_on):
            return 0
        # A large job's folder is on a file system that others use too.
        time.sleep(max(WATCH_SECONDS, 5 * (time.monotonic() - began)))
        run = find(str(run.folder)) if run.is_last else run  # a requeued job has a new record
