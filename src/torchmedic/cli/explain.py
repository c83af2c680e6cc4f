"""Diagnose logs, run folders, traces, snapshots or dumps. Needs no torch."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags, formats
from torchmedic.cli.console import console_user, reading_bar
from torchmedic.reports.safe_text import write_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a file, a folder, or - for stdin (default: the latest run)",
    )
    formats.add_format(parser, brief=True)
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.paths:
        from torchmedic.api.listing import latest

        arguments.paths = [latest()]
        console_user().tell(f"the latest run is {arguments.paths[0]}")
    if arguments.format == "html":
        return _write_page(arguments)
    if arguments.format == "brief":
        return _write_brief(arguments)
    from torchmedic import api

    with reading_bar() as progress:
        diagnosis = api.explain(*arguments.paths, ignore=arguments.ignore, progress=progress)
    formats.write(diagnosis, arguments.format, "" if arguments.paths[1:] else arguments.paths[0])
    return int(diagnosis.reaches("warning"))


def _write_brief(arguments: argparse.Namespace) -> int:
    from torchmedic.api.briefing import explain_briefly

    with reading_bar() as progress:
        paths, ignore = arguments.paths, arguments.ignore
        diagnosis, text = explain_briefly(*paths, ignore=ignore, progress=progress)
    write_text(text, sys.stdout)
    return int(diagnosis.reaches("warning"))


def _write_page(arguments: argparse.Namespace) -> int:
    from torchmedic.api.explaining import explain_as_page

    formats.refuse_page_on_terminal(arguments.format)
    with reading_bar() as progress:
        paths, ignore = arguments.paths, arguments.ignore
        diagnosis, page = explain_as_page(*paths, ignore=ignore, progress=progress)
    sys.stdout.buffer.write(page)  # UTF-8, whatever the locale
    return int(diagnosis.reaches("warning"))
