"""How a watcher hooks into the job without being seen by it, and without failing it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import journal
from .wrapper_importlib_bootstrap import NO_HOOKS, Patch, make_wrapper, share_defaults
from .wrapper_importlib_bootstrap import calling_after as calling_after

Hook = Callable[..., Any]
DEVICE_FAILED = r"(?:CUDA|HIP|cuDNN) error|device-side assert|CUBLAS_STATUS|illegal memory access"
HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep

_watchers: list[Watcher] = []
_undoings: list[Callable[[], object]] = []
_endings: list[Hook] = []
wrappers: weakref.WeakKeyDictionary[Hook, Patch] = weakref.WeakKeyDictionary()
constructors: list[tuple[Any, Hook]] = []  # each class with a hook after its `__init__`


def _never() -> bool:
    return False


# True while dynamo traces the caller, and a plain `return False` otherwise.
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", _never
)


class Watcher:
    """Switches itself off, and records a gap, when one of its hooks raises."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, name: str, essential: bool = False) -> None:
        self.name = name
        self.essential = essential  # the job was only launched for its sake, and ends with it
        self.on = True
        _watchers.append(self)

    def switch_off(self) -> None:
        self.on = False

    def fail(self, error: Exception, installing: bool = False) -> None:
        if self._is_finalizing():
            return
        if came_from_signal_handler(error):
            raise error
        self.switch_off()
        effect = f"the {self.name} watcher switched itself off"
        if installing and isinstance(error, (AttributeError, ImportError)):
            lack = str(error).partition(" (")[0]
            journal.gap(f"{effect} under torch {torch.__version__}: {lack}")
        elif not re.search(DEVICE_FAILED, str(error)):  # the job's next call will raise that itself
            note_bug(effect, error)
        if self.essential:
            os._exit(2)

    def keep(self, handle: Any) -> None:
        """Take over a hook's handle, or a function that undoes a change, for `detach`."""
        if isinstance(handle, RemovableHandle):
            _keep_out_of_pickles(handle.hooks_dict_ref())
        _undoings.append(getattr(handle, "remove", handle))

    def at_end(self, hook: Callable[[], object]) -> None:
        """Call `hook` once, when the process exits or the watch ends."""
        _endings.append(self.guard(hook))

    def guard(self, hook: Hook) -> Hook:
        """`hook`, made safe to hand to torch or to Python as a callback."""

        compiling = is_compiling  # a hook may run while the interpreter clears our globals

        def guarded(*args: Any) -> Any:
            if not compiling() and self.on:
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
        owner: object,
        name: str,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        failed: Hook | None = None,
    ) -> Callable[[], None]:
        """Observe a function. Returns what takes these hooks off again, as `detach` does.

        The hooks get the positional arguments as one tuple: before(args, kwargs), which may return
        other arguments; after(args, result); failed(args, error). The `before` that was added last
        runs first, and its `after` last.
        """
        wrapper = getattr(owner, name)
        patch = wrappers.get(wrapper) if isinstance(wrapper, FunctionType) else None
        if patch is None or patch.place != (id(owner), name):
            patch = Patch(owner, name)
            wrapper = hidden_from_compiler(make_wrapper(wrapper, patch, is_compiling))
            wrappers[wrapper] = patch
            setattr(owner, name, wrapper)
        if name == "__init__" and after:
            constructors.append((owner, after))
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

        self.keep(unwrap)
        return unwrap


def _raise_in_job(error: BaseException, frame: FrameType, *_: object) -> None:
    """Python removes a profile function that raises."""
    if not is_ours(frame.f_code):
        raise error


def _keep_out_of_pickles(hooks: Any) -> None:
    """cloudpickle copies torch's global hooks with any optimizer class of the script's own."""

    def reduce(_protocol: int) -> tuple[Any, ...]:
        items = list(hooks.items())
        theirs = [(key, hook) for key, hook in items if not _is_our_hook(hook)]
        return type(hooks), (), None, None, iter(theirs)

    if "__reduce_ex__" not in vars(hooks):
        hooks.__reduce_ex__ = reduce
        _undoings.append(lambda: delattr(hooks, "__reduce_ex__"))


def _is_our_hook(hook: object) -> bool:
    return isinstance(hook, FunctionType) and is_ours(hook.__code__)


def named(name: str) -> list[Watcher]:
    """The watcher of this name, if it is on."""
    return [watcher for watcher in _watchers if watcher.name == name and watcher.on]


def wind_up() -> None:
    while _endings:
        _endings.pop()()


def detach() -> None:
    """Write the last facts, and leave torch as it was found."""
    wind_up()
    while _watchers:
        _watchers.pop().switch_off()
    while _undoings:
        with contextlib.suppress(Exception):  # the others must still be undone
            _undoings.pop()()
    constructors.clear()
    journal.close()
    atexit.unregister(wind_up)


def note_bug(effect: str, error: Exception) -> None:
    frames = traceback.walk_tb(error.__traceback__)
    ours = [(frame.f_code, line) for frame, line in frames if is_ours(frame.f_code)]
    where = "".join(f" at {code.co_filename[len(HOME) :]}:{line}" for code, line in ours[-1:])
    journal.gap(f"{effect}: {type(error).__name__}{where}: {str(error)[:100]}")


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(HOME)


def came_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler in whatever code it interrupts. What that raises is the job's."""
    handlers = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # a partial
        for function in (handler, type(handler).__call__):
            handlers.add(getattr(function, "__code__", None))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def hidden_from_compiler(function: Hook) -> Hook:
    """After a graph break torch.compile would compile the probe's own frames. Private API."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


atexit.register(wind_up)
