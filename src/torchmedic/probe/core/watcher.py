"""How a watcher hooks into the job without being seen by it, and without failing it."""

from __future__ import annotations

import functools
import os
import re
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from .probe_frames import HOME, hidden_from_compiler, is_compiling, is_ours, with_callees_hidden
from .scheduler import Backoff, TimeBudget
from .session import Event, Hook, Undo, current_session
from .wrapper_importlib_bootstrap import NO_HOOKS, Patch, make_wrapper, share_defaults

P = ParamSpec("P")
T = TypeVar("T")
DEVICE_FAILED = r"(?:CUDA|HIP|cuDNN) error|device-side assert|CUBLAS_STATUS|illegal memory access"

wrappers: weakref.WeakKeyDictionary[Hook, Patch] = weakref.WeakKeyDictionary()


class Watcher:
    """Switches itself off, and records a gap, when one of its hooks raises."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, name: str, essential: bool = False) -> None:
        self.name = name
        self.essential = essential  # the job was only launched for its sake, and ends with it
        self.enabled = True
        self.session = current_session()
        self.session.watchers.append(self)

    def subscribe(self, event: Event[P], hook: Callable[P, object]) -> Undo:
        """Call `hook` at each such event, until the function that this returns is called."""
        disconnect = event.connect(self, hook) if event.connect else None
        subscribers, guarded = self.session.subscribers, self.guard(hook)
        subscribers[event] = (*subscribers.get(event, ()), guarded)

        def unsubscribe() -> None:
            subscribers[event] = tuple(each for each in subscribers[event] if each is not guarded)
            if disconnect:
                disconnect()

        return self.keep(unsubscribe)

    def after(self, steps: int, hook: Callable[[], object]) -> None:
        """Call `hook` once, that many optimizer steps from now. Waiting costs a step nothing."""
        self.session.scheduler.call_at(self.session.progress.steps + steps, self.guard(hook))

    def repeat(self, backoff: Backoff, hook: Callable[[], object]) -> None:
        """Call `hook` after more and more steps."""

        def call() -> None:
            self.repeat(backoff, hook)
            hook()

        self.after(int(backoff.gap(self.session.progress.steps)), call)

    def budget(self, check: str, free_seconds: float, share: float) -> TimeBudget:
        """Reserve a share of the run's time for one of this watcher's checks."""
        return self.session.scheduler.budget(f"{self.name} {check}", free_seconds, share)

    def at_end(self, hook: Callable[[], object]) -> None:
        """Call `hook` once, at exit (after an error too, but no kill) or when `watch` ends."""
        self.session.end_hooks.append(self.guard(hook))

    def keep(self, handle: RemovableHandle | Undo) -> Undo:
        """Remove this hook or undo this change when the session closes, or by the result."""
        if isinstance(handle, RemovableHandle):
            self._hide_from_pickles(handle.hooks_dict_ref())
        undos = self.session.undos
        undo = handle.remove if isinstance(handle, RemovableHandle) else handle
        undos[undo] = None

        def undo_once() -> None:
            if undos.pop(undo, True) is None:
                undo()

        return undo_once

    def guard(self, hook: Hook) -> Hook:
        """`hook`, made safe to hand to torch or to Python as a callback."""
        compiling = is_compiling  # a hook may run while the interpreter clears our globals
        hook = with_callees_hidden(hook)

        def guarded(*args: Any) -> Any:
            if not compiling() and self.enabled:
                try:
                    return hook(*args)
                except Exception as error:
                    self.fail(error)
            return None

        return hidden_from_compiler(guarded)

    def finalizer(self, hook: Hook) -> Hook:
        """A guard for a weak reference's callback, where Python discards what is raised.

        That would lose a Ctrl-C, or the exit that the job's signal handler asks for.
        """
        guarded = self.guard(hook)

        def finalize(reference: object) -> None:
            try:
                guarded(reference)
            except BaseException as error:
                if sys.getprofile():
                    raise
                sys.setprofile(functools.partial(_raise_in_job, error))

        return hidden_from_compiler(finalize)

    def wrap(
        self,
        owner: Any,
        name: str,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        failed: Hook | None = None,
    ) -> Undo:
        """Observe a function that has no event, until the function that this returns is called.

        A function is patched once, however many observe it. The hooks get the positional
        arguments as one tuple: before(args, kwargs), which may return other arguments;
        after(args, result); failed(args, error). The last `before` runs first, its `after` last.
        """
        wrapper = getattr(owner, name)
        patch = wrappers.get(wrapper) if isinstance(wrapper, FunctionType) else None
        if patch is None or patch.place != (id(owner), name):
            patch = Patch(owner, name)
            wrapper = hidden_from_compiler(make_wrapper(wrapper, patch, is_compiling))
            wrappers[wrapper] = patch
            setattr(owner, name, wrapper)
        if name == "__init__" and after:
            self.session.constructor_hooks.append((owner, after))
        first = [self.guard(before)] if before else []
        if wrapper.__defaults__:
            first.append(self.guard(share_defaults(wrapper)))
        added = first, [(self, after)] if after else [], [self.guard(failed)] if failed else []
        old = patch.hooks
        patch.hooks = (*added[0], *old[0]), (*old[1], *added[1]), (*old[2], *added[2])

        def unwrap() -> None:
            ours = {id(hook) for hooks in added for hook in hooks}
            patch.hooks = tuple(tuple(h for h in each if id(h) not in ours) for each in patch.hooks)
            # The job may have wrapped it again.
            if patch.hooks == NO_HOOKS and getattr(owner, name) is wrapper:
                original = wrapper.__wrapped__
                delattr(owner, name) if patch.inherited else setattr(owner, name, original)

        return self.keep(unwrap)

    def fail(self, error: Exception, installing: bool = False) -> None:
        if self._is_finalizing():
            return
        if came_from_signal_handler(error):
            raise error
        self.enabled = False
        effect = f"the {self.name} watcher switched itself off"
        if installing and isinstance(error, (AttributeError, ImportError)):
            missing = str(error).partition(" (")[0]
            self.session.writer.gap(f"{effect} under torch {torch.__version__}: {missing}")
        elif not re.search(DEVICE_FAILED, str(error)):  # the job's next call will raise that itself
            record_bug(effect, error)
        if self.essential:
            os._exit(2)

    def _hide_from_pickles(self, hooks: Any) -> None:
        """cloudpickle copies torch's global hooks with any optimizer class of the script's own."""

        def reduce(_protocol: int) -> tuple[Any, ...]:
            theirs = [(key, hook) for key, hook in list(hooks.items()) if not _is_our_hook(hook)]
            return type(hooks), (), None, None, iter(theirs)

        if "__reduce_ex__" not in vars(hooks):
            hooks.__reduce_ex__ = reduce
            self.keep(lambda: delattr(hooks, "__reduce_ex__"))


def once_per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Calls `make` at the first use, and again in a forked child, which inherits the hooks."""
    made = functools.cache(lambda _pid: make())
    return lambda: made(os.getpid())


def record_bug(effect: str, error: Exception) -> None:
    """Record an error of the probe's own as a gap."""
    frames = traceback.walk_tb(error.__traceback__)
    ours = [(frame.f_code, line) for frame, line in frames if is_ours(frame.f_code)]
    where = "".join(f" at {code.co_filename[len(HOME) :]}:{line}" for code, line in ours[-1:])
    current_session().writer.gap(f"{effect}: {type(error).__name__}{where}: {str(error)[:100]}")


def came_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler in whatever code it interrupts. What that raises is the job's."""
    handlers = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # a partial
        for function in (handler, type(handler).__call__):
            handlers.add(getattr(function, "__code__", None))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _raise_in_job(error: BaseException, frame: FrameType, *_: object) -> None:
    """Python removes a profile function that raises."""
    if not is_ours(frame.f_code):
        raise error


def _is_our_hook(hook: object) -> bool:
    return isinstance(hook, FunctionType) and is_ours(hook.__code__)


def has_device_failed(error: BaseException | None) -> bool:
    """NCCL's watchdog then aborts the process within about 0.1 s."""
    text = next((part for part in getattr(error, "args", ()) if type(part) is str), "")
    return bool(re.search(DEVICE_FAILED, text)) and "out of memory" not in text
