"""Train a few steps, and say where the time and the memory go."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags

STEPS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_command(parser)
    flags.add_steps(parser, "how many optimizer steps to measure, after a warm-up", STEPS)
    parser.add_argument(
        "--prove", action="store_true", help="run the job again with each fix, and measure it"
    )
    flags.add_permissions(parser)
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.profiling import ProfileOptions, profile
    from torchmedic.cli.console import console_user
    from torchmedic.reports import phrases, terminal

    options = ProfileOptions(
        out=arguments.out,
        steps=arguments.steps,
        prove=arguments.prove,
        allowed=flags.permissions_of(arguments),
        ignore=arguments.ignore,
    )
    user = console_user()
    profiled = profile(flags.command_of(arguments), options, user)
    if profiled.traces:
        first, ranks = phrases.relative(profiled.traces[0]), profiled.traces[1:]
        beside = ", with each rank's beside it" if ranks else ""
        user.tell(f"Perfetto opens the trace {first}{beside}")
    terminal.write(profiled.diagnosis, sys.stdout, profiled.report)
    return int(profiled.diagnosis.reaches("warning")) if profiled.conclusive else flags.INCONCLUSIVE
