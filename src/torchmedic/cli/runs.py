"""List the recorded runs, count their failures by host, or remove old ones to make room."""

from __future__ import annotations

import argparse
import os
import sys

from torchmedic.model.errors import TorchmedicError
from torchmedic.reports.safe_text import write_text


def configure(parser: argparse.ArgumentParser) -> None:
    where = "a run folder, or a folder of them (default: this one, and its .torchmedic/)"
    parser.add_argument("folders", nargs="*", metavar="DIR", help=where)
    parser.add_argument("--format", choices=["text", "json"], default="text")
    meaning = "count which hosts and causes keep coming back; DIR may also be a folder of logs"
    parser.add_argument("--by-host", action="store_true", help=meaning)
    parser.add_argument(
        "--prune",
        action="store_true",
        help="first free half of the space, from .torchmedic/ or the folders named; the latest and"
        " the last healthy run of each command stay",
    )
    meaning = "with --prune: stop once the runs take at most N MiB"
    parser.add_argument("--keep-mib", type=int, metavar="N", help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic.api.listing import list_runs

    if arguments.keep_mib is not None and (arguments.keep_mib < 0 or not arguments.prune):
        raise TorchmedicError("`--keep-mib` takes a size of 0 or more, and needs `--prune`")
    for folder in arguments.folders:
        if not os.path.isdir(folder):
            raise TorchmedicError(f"{folder}: not a folder")
    if arguments.prune:
        _prune(arguments)
    if arguments.by_host:
        return _count_by_host(arguments)
    runs = list_runs(arguments.folders)
    if arguments.format == "json":
        import json

        sys.stdout.write(json.dumps([vars(run) for run in runs], indent=2) + "\n")
    else:
        from torchmedic.reports.run_list import as_table

        _write(as_table(runs) if runs else "no recorded run\n")
    return 0


def _count_by_host(arguments: argparse.Namespace) -> int:
    import json

    import msgspec

    from torchmedic.api.by_host import by_host
    from torchmedic.reports import run_list

    tally = by_host(arguments.folders)
    if arguments.format == "json":
        _write(json.dumps(msgspec.to_builtins(tally), indent=2) + "\n")
    else:
        _write(run_list.by_host(tally))
    return 0


def _write(text: str) -> None:
    write_text(text, sys.stdout)


def _prune(arguments: argparse.Namespace) -> None:
    from torchmedic.api.listing import prune
    from torchmedic.cli.console import console_user
    from torchmedic.model import units
    from torchmedic.reports.phrases import relative

    tell, pruned = console_user().tell, prune(arguments.folders, arguments.keep_mib)
    for path, size, only_weights in pruned.removed:
        what = "the saved weights of " * only_weights + relative(str(path.absolute()))
        tell(f"removed {what} ({units.size(size)})")
    for failure in pruned.failures:
        tell(failure)
    freed = sum(each.bytes for each in pruned.removed)
    done = f"freed {units.size(freed)}" if freed else "removed nothing"
    tell(
        f"{done}; {units.size(pruned.left)} remain. Running jobs stay, and so do the latest and"
        " the last healthy run of each command"
    )
