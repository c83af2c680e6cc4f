"""Take a few steps, then test the whole dataset against the model's limits."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli.parser import (
    INCONCLUSIVE,
    add_command,
    add_hang_after,
    add_ignore,
    add_permissions,
    command_of,
    permissions_of,
    seconds,
    steps,
)

STEPS = 8
TIME_LIMIT_SECONDS = 1800.0  # a job may tokenize or load a model for long before its first step


def configure(parser: argparse.ArgumentParser) -> None:
    add_command(parser)
    parser.add_argument(
        "--steps",
        type=steps,
        default=STEPS,
        metavar="N",
        help="learn the limits from N steps (default: %(default)s)",
    )
    parser.add_argument(
        "--budget",
        type=seconds,
        metavar="S",
        help="read the data for at most S seconds (default: 120, or 30 for a stream"
        " of no stated length)",
    )
    parser.add_argument(
        "--time-limit",
        type=seconds,
        default=TIME_LIMIT_SECONDS,
        metavar="S",
        help="end a job that has not taken its steps after S seconds (default: %(default)g)",
    )
    add_hang_after(parser)
    add_permissions(parser)
    add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.checking import CheckOptions, check
    from torchmedic.cli.console import console_user
    from torchmedic.cli.progress import scanning_bar
    from torchmedic.reports import terminal

    options = CheckOptions(
        out=arguments.out,
        steps=arguments.steps,
        budget=arguments.budget,
        time_limit=arguments.time_limit,
        hang_after=arguments.hang_after,
        allowed=permissions_of(arguments),
        ignore=arguments.ignore,
    )
    with scanning_bar() as progress:
        checked = check(command_of(arguments), options, console_user(), progress)
    terminal.write(checked.diagnosis, sys.stdout, checked.report)
    if checked.diagnosis.reaches("warning"):
        return 1
    return 0 if checked.conclusive else INCONCLUSIVE
