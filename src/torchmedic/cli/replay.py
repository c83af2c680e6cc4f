"""Reproduce a recorded failure in one traced step."""

from __future__ import annotations

import argparse
import sys

from torchmedic.cli import flags

STATUSES = {"reproduced": 1, "gone": 0, "unknown": 2}


def configure(parser: argparse.ArgumentParser) -> None:
    run = "a run folder (default: the latest run here)"
    parser.add_argument("run", nargs="?", metavar="RUN_DIR", help=run)
    parser.add_argument(
        "--out", metavar="DIR", help="for the reports and repro.py (default: RUN_DIR)"
    )
    flags.add_permissions(parser)
    parser.add_argument(
        "--yes", action="store_true", help="agree to a long replay, or to a stranger's command"
    )
    limit = "end each relaunch after S seconds (default: twice the recorded time, and 5 minutes)"
    flags.add_seconds(parser, "--time-limit", limit)
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic import api
    from torchmedic.cli.console import console_user
    from torchmedic.reports import terminal

    diagnosis, report = api.replay(
        arguments.run,
        out=arguments.out,
        ignore=arguments.ignore,
        allowed=flags.permissions_of(arguments),
        time_limit=arguments.time_limit,
        user=console_user(agrees=arguments.yes),
    )
    terminal.write(diagnosis, sys.stdout, report)
    verdict = diagnosis.replay.verdict if diagnosis.replay else "unknown"
    return STATUSES["unknown" if verdict == "reproduced" and not report else verdict]
