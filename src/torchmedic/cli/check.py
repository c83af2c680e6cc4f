"""Take a few steps, then test the whole dataset against the model's limits."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags

STEPS = 8
TIME_LIMIT_SECONDS = 1800.0  # a job may tokenize or load a model for long before its first step


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_command(parser)
    flags.add_steps(parser, "learn the limits from N steps", STEPS)
    budget = "read the data for at most S seconds"
    budget += " (default: 120, or 30 for a stream of no stated length)"
    flags.add_seconds(parser, "--budget", budget)
    time_limit = "end a job that has not taken its steps after S seconds"
    flags.add_seconds(parser, "--time-limit", time_limit, TIME_LIMIT_SECONDS)
    flags.add_hang_after(parser)
    flags.add_permissions(parser)
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.checking import CheckOptions, check
    from torchmedic.cli.console import console_user, scanning_bar
    from torchmedic.reports import terminal

    options = CheckOptions(
        out=arguments.out,
        steps=arguments.steps,
        budget=arguments.budget,
        time_limit=arguments.time_limit,
        hang_after=arguments.hang_after,
        allowed=flags.permissions_of(arguments),
        ignore=arguments.ignore,
    )
    with scanning_bar() as progress:
        checked = check(flags.command_of(arguments), options, console_user(), progress)
    terminal.write(checked.diagnosis, sys.stdout, checked.report)
    if checked.diagnosis.reaches("warning"):
        return 1
    return 0 if checked.conclusive else flags.INCONCLUSIVE
