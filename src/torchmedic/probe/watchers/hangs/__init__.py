"""A thread that tells the supervisor how long this process has made no progress, and on request
where it stands. It adds nothing to a step: it only reads counters that are kept anyway.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
from typing import Any

import torch
from torch.utils.data._utils import signal_handling

from ... import STACKS, WATCH_STALLS
from ...core import crash_stacks, events, threads
from ...core.session import current_session
from ...core.watcher import Watcher, has_device_failed
from . import termination
from .membership import membership
from .sentry import sentry

Args = tuple[Any, ...]


def install(watcher: Watcher) -> None:
    if not os.environ.get(WATCH_STALLS):
        return

    def start(*_: object) -> None:
        if sentry.claim():
            threads.start(watcher.guard(sentry.keep_watch))

    def start_in_worker(*_: object) -> None:
        sentry.become_worker()
        start()

    def default_group_changes(args: Args, _: object) -> None:
        if args[0] is None:
            if not has_device_failed(error := sys.exc_info()[1]):  # its traceback goes first
                sentry.leave(error)
        else:
            membership.join(args[0])
            crash_stacks.cover_all_threads()
            termination.arm(membership.rank if membership.size > 1 else None)
            start()
            sentry.joined()

    def about_to_print(args: Args, _: object) -> None:
        """The launcher may be about to end this rank. All that is slow follows the traceback."""
        is_fatal = args[1] is getattr(sys, "last_value", None) and not hasattr(sys, "ps1")
        if is_fatal and membership.size > 1:
            termination.keep_stack_of(args[1])

    _dump_stacks_on_request()
    start()
    atexit.register(watcher.guard(sentry.stop))
    atexit.register(watcher.guard(termination.disarm))
    watcher.subscribe(events.fatal_error, sentry.leave)
    watcher.wrap(sys, "excepthook", before=about_to_print)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=sentry.forget_parent)
        os.register_at_fork(after_in_child=watcher.guard(termination.disarm))
    # A forked child gets a thread only once it shows that it trains or loads.
    watcher.wrap(signal_handling, "_set_worker_signal_handlers", after=start_in_worker)
    watcher.wrap(torch.optim.Optimizer, "__init__", after=start)
    if torch.distributed.is_available():
        c10d = torch.distributed.distributed_c10d
        watcher.wrap(c10d, "_new_process_group_helper", before=membership.note_timeout)
        watcher.wrap(c10d, "_update_default_pg", before=default_group_changes)


def _dump_stacks_on_request() -> None:
    """For when native code holds the GIL. SIGURG, since by default it does nothing."""
    if sys.platform == "linux" and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        descriptor = current_session().writer.open_shared(STACKS)
        if descriptor >= 0:
            faulthandler.register(signal.SIGURG, descriptor, all_threads=True, chain=True)
