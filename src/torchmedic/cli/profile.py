"""Train a few steps, and say where the time and the memory go."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli.parser import (
    INCONCLUSIVE,
    add_command,
    add_ignore,
    add_permissions,
    command_of,
    permissions_of,
    steps,
)

STEPS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_command(parser)
    parser.add_argument(
        "--steps",
        type=steps,
        default=STEPS,
        metavar="N",
        help="how many optimizer steps to measure, after a warm-up (default: %(default)s)",
    )
    parser.add_argument(
        "--prove", action="store_true", help="run the job again with each fix, and measure it"
    )
    add_permissions(parser)
    add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.profiling import ProfileOptions, profile
    from torchmedic.cli.console import console_user
    from torchmedic.reports import phrases, terminal

    options = ProfileOptions(
        out=arguments.out,
        steps=arguments.steps,
        prove=arguments.prove,
        allowed=permissions_of(arguments),
        ignore=arguments.ignore,
    )
    user = console_user()
    profiled = profile(command_of(arguments), options, user)
    if profiled.traces:
        first, ranks = phrases.relative(profiled.traces[0]), profiled.traces[1:]
        beside = ", with each rank's beside it" if ranks else ""
        user.tell(f"Perfetto opens the trace {first}{beside}")
    terminal.write(profiled.diagnosis, sys.stdout, profiled.report)
    return int(profiled.diagnosis.reaches("warning")) if profiled.conclusive else INCONCLUSIVE
