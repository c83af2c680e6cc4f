"""Find out by short relaunches why a recorded run did not learn."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags


def configure(parser: argparse.ArgumentParser) -> None:
    run = "a run folder (default: the latest run here)"
    parser.add_argument("run", nargs="?", metavar="RUN_DIR", help=run)
    parser.add_argument("--out", metavar="DIR", help="for the reports (default: RUN_DIR)")
    flags.add_experiment_budget(parser)
    flags.add_permissions(parser)
    parser.add_argument("--yes", action="store_true", help="agree to a stranger's command")
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.experimenting import experiment
    from torchmedic.cli.console import console_user
    from torchmedic.reports import terminal

    diagnosis, report = experiment(
        arguments.run,
        console_user(agrees=arguments.yes),
        flags.permissions_of(arguments),
        arguments.budget,
        out=arguments.out,
        ignore=arguments.ignore,
    )
    terminal.write(diagnosis, sys.stdout, report)
    return int(diagnosis.reaches("warning"))
