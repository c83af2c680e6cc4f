"""The command line: one module for each command, which parses, calls the API and prints."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from torchmedic.cli import check, codes, explain, profile, replay, run
from torchmedic.cli.parser import Parser
from torchmedic.model.errors import TorchmedicError, unknown
from torchmedic.model.version import __version__
from torchmedic.reports.plain import inert

COMMANDS = {
    "run": run,
    "explain": explain,
    "profile": profile,
    "check": check,
    "replay": replay,
    "codes": codes,
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        # Collecting garbage among the imports, and again at exit, takes a fifth of a short command.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    parser = Parser(
        prog="torchmedic",
        description="Finds out why a PyTorch training run crashed, went NaN, hung, leaked, crawled"
        " or learnt nothing.",
        epilog="`torchmedic COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="name", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = command.__doc__
        command.configure(subparsers.add_parser(name, help=summary, description=summary))
    try:
        if not arguments:
            parser.print_help(sys.stderr)
            return 2
        if not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
            raise unknown("command", arguments[0], COMMANDS)
        parsed = parser.parse_args(arguments)
        if parsed.name is None:
            raise TorchmedicError(f"name a command: {', '.join(COMMANDS)}")
        status: int = COMMANDS[parsed.name].execute(parsed)
        return status
    except TorchmedicError as error:
        print(f"torchmedic: {inert(str(error))}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left; keep Python from failing again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
