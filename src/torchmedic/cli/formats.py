"""The flag `--format`, and writing a diagnosis in the format that it names."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from torchmedic.model.errors import TorchmedicError
from torchmedic.reports.safe_text import write_text

if TYPE_CHECKING:
    from torchmedic.model.findings import Diagnosis


def add_format(parser: argparse.ArgumentParser, brief: bool = False) -> None:
    parser.add_argument(
        "--format",
        choices=["text", "json", "markdown", "html", *["brief"] * brief],
        default="text",
        help="markdown is for pasting into an issue; html is one page with charts, for a browser."
        + " brief is all that is known in 2,000 tokens, for a model." * brief
        + " Secrets are redacted in every format",
    )


def refuse_page_on_terminal(chosen: str) -> None:
    if chosen == "html" and sys.stdout.isatty():
        raise TorchmedicError("a page is megabytes of HTML: add `> report.html` to the command")


def write(diagnosis: Diagnosis, chosen: str, path: str = "") -> None:
    """For every format but the page, which needs more than the diagnosis."""
    if chosen == "json":
        from torchmedic.reports.json_report import as_json

        sys.stdout.write(as_json(diagnosis))
    elif chosen == "markdown":
        from torchmedic.reports.markdown import as_markdown

        write_text(as_markdown(diagnosis), sys.stdout)
    else:
        from torchmedic.reports import terminal

        terminal.write(diagnosis, sys.stdout, path=path)
