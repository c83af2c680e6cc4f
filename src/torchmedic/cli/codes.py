"""List the diagnoses, or print one's manual page."""

from __future__ import annotations

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "such as non-finite (default: list all)"
    parser.add_argument("code", nargs="?", metavar="CODE", help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.diagnosis.rule_loading import load_rules
    from torchmedic.reports import manual, terminal

    rules, gaps = load_rules()
    for gap in gaps:
        print(f"torchmedic: {gap}", file=sys.stderr)
    pages = {rule.code: manual.ManualPage(rule.code, rule.group, rule.manual) for rule in rules}
    width = terminal.width_of(sys.stdout)
    if arguments.code is None:
        print(manual.index(pages.values(), width))
    else:
        print(manual.page(manual.find(pages, arguments.code), width))
    return 0
