"""Diagnose logs, run folders, traces, snapshots or dumps. Needs no torch."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags
from torchmedic.cli.console import reading_bar
from torchmedic.model.errors import TorchmedicError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder, or - for stdin")
    parser.add_argument(
        "--format",
        choices=["text", "json", "markdown", "html"],
        default="text",
        help="markdown is for pasting into an issue; html is one page with charts, for a browser."
        " Secrets are redacted in every format",
    )
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.format == "html":
        return _write_page(arguments)
    from torchmedic import api

    with reading_bar() as progress:
        diagnosis = api.explain(*arguments.paths, ignore=arguments.ignore, progress=progress)
    if arguments.format == "json":
        from torchmedic.reports.json_report import as_json

        sys.stdout.write(as_json(diagnosis))
    elif arguments.format == "markdown":
        from torchmedic.reports.markdown import as_markdown

        encoding = sys.stdout.encoding or "utf-8"
        text = as_markdown(diagnosis)
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    else:
        from torchmedic.reports import terminal

        terminal.write(diagnosis, sys.stdout)
    return int(diagnosis.reaches("warning"))


def _write_page(arguments: argparse.Namespace) -> int:
    from torchmedic.api.explaining import explain_as_page

    if sys.stdout.isatty():
        raise TorchmedicError("a page is megabytes of HTML: add `> report.html` to the command")
    with reading_bar() as progress:
        paths, ignore = arguments.paths, arguments.ignore
        diagnosis, page = explain_as_page(*paths, ignore=ignore, progress=progress)
    sys.stdout.buffer.write(page)  # UTF-8, whatever the locale
    return int(diagnosis.reaches("warning"))
