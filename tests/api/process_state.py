"""All that a watch could leave behind in its process. The tests' jobs import this."""

import _thread
import atexit
import faulthandler
import gc
import os
import signal
import sys
import time
import types

_at_exit = []


def follow_atexit():
    """Python does not list its exit functions."""
    register, unregister = atexit.register, atexit.unregister

    def registered(function, *args, **keywords):
        _at_exit.append(function)
        return register(function, *args, **keywords)

    def unregistered(function):
        _at_exit[:] = [each for each in _at_exit if each != function]
        unregister(function)

    atexit.register, atexit.unregister = registered, unregistered


def _is_ours(thing):
    function = thing.__func__ if type(thing) is types.MethodType else thing
    if type(function) is not types.FunctionType:
        return False
    return f"{os.sep}torchmedic{os.sep}" in function.__code__.co_filename


def _patches():
    """Each function of torchmedic's that another module, a class or a table of hooks holds."""
    found = []
    for name, module in list(sys.modules.items()):
        if "torchmedic" in name or name == "__main__" or type(module) is not types.ModuleType:
            continue
        for key, value in list(vars(module).items()):
            held = [value]
            if issubclass(type(value), type):
                held = list(vars(value).values())
            elif issubclass(type(value), dict) and "hooks" in key:
                held = list(value.values())
            found += [f"{name}.{key}" for each in held if _is_ours(each)]
    return sorted(found)


def _descriptors():
    paths = []
    for number in os.listdir("/proc/self/fd"):
        if os.path.islink(link := f"/proc/self/fd/{number}"):
            paths.append(os.readlink(link))
    return sorted(path for path in paths if path.startswith("/") and "/dev/shm" not in path)


def take():
    gc.collect()
    with open("/proc/self/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt"))
    torch = sys.modules.get("torch")
    return {
        "patches": _patches(),
        "modules": [name for name in sys.modules if name.startswith("_torchmedic")],
        "finders": [type(each).__name__ for each in sys.meta_path if "Torch" in repr(each)],
        "threads": _thread._count(),
        "handlers": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        "caught": caught,
        "faulthandler": faulthandler.is_enabled(),
        "tracers": repr((sys.getprofile(), sys.gettrace(), gc.callbacks, gc.isenabled())),
        "modes": torch
        and [torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()],
        "environment": dict(os.environ),
        "atexit": [repr(each) for each in _at_exit if _is_ours(each)],
        "descriptors": _descriptors(),
    }


def changes(before, patience=20):
    """A thread takes a moment to notice that it should end."""
    deadline = time.monotonic() + patience
    while _thread._count() > before["threads"] and time.monotonic() < deadline:
        time.sleep(0.05)
    after = take()
    return {name: [before[name], after[name]] for name in before if before[name] != after[name]}
