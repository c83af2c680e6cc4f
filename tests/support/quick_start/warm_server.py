"""Imports torch once, and forks for each script that a `warm_client` hands over.

It serves from inside `sitecustomize`. A fork gives the interpreter the client's command line and
returns, so Python itself runs the script, with no frame of this file under it.
"""

import _testinternalcapi
import builtins
import contextlib
import ctypes
import gc
import importlib
import io
import json
import marshal
import os
import runpy
import select
import signal
import socket
import sys

from warm_client import LIBRARIES

PARTS = {
    "torch": ["torch._dynamo"],  # every optimizer imports it
    "transformers": ["torch._dynamo", "transformers.trainer"],
    "lightning": ["torch._dynamo", "lightning"],
}


def serve(library):
    """Returns only in a fork. The server ends when its standard input does."""
    listener = socket.socket(fileno=int(os.environ["WARM_LISTENER"]))
    running = {}  # by a descriptor that tells of its end: each fork and its client
    while True:
        clients = {client: pid for pid, client in running.values() if client.fileno() >= 0}
        ready = select.select([0, listener, *running, *clients], [], [])[0][0]
        if ready == 0:
            for pid, _client in running.values():
                _kill(pid)
            os._exit(0)
        elif ready in running:
            _tell_the_end(*running.pop(ready))
            os.close(ready)
        elif ready in clients:  # it has been killed
            _kill(clients[ready])
            ready.close()
        else:
            for name in PARTS[library]:
                importlib.import_module(name)
            gc.freeze()
            client = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            if request and not (pid := os.fork()):
                for each in (listener, client, *clients):
                    each.close()
                return _become(marshal.loads(request), streams, [*streams, *running])
            if request:
                running[os.pidfd_open(pid)] = pid, client
                with contextlib.suppress(OSError):
                    client.send(b"%d" % pid)
            for stream in streams:
                os.close(stream)


def _kill(pid):
    for kill in (os.killpg, os.kill):  # it may not have its group yet
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def _tell_the_end(pid, client):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with client, contextlib.suppress(OSError):
        client.send(b"%d" % status)


def _become(request, streams, to_close):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in to_close:
        os.close(descriptor)
    _join_namespaces(request["pid"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environ"])
    command = {name: request[name] for name in ("argv", "orig_argv")}
    script = {"run_command": None, "run_filename": os.path.abspath(request["argv"][0])}
    _testinternalcapi.set_config({**_testinternalcapi.get_config(), **command, **script})
    sys.path[:] = request["path"]
    if request["unbuffered"]:
        raw = io.FileIO(1, "w", closefd=False)
        sys.stdout = sys.__stdout__ = io.TextIOWrapper(raw, "utf-8", write_through=True)
    sys.modules["torch"].seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if request["boot"]:
        boot = runpy.run_path(request["boot"])
        if plan := os.environ.get("TORCHMEDIC_SANDBOX_PLAN"):
            unguarded = {**json.loads(plan), "guarded": False}  # no fork can join a seccomp filter
            os.environ["TORCHMEDIC_SANDBOX_PLAN"] = json.dumps(unguarded)
            boot["_redirect_writes"]()
        _attach_at_first_import(boot["load"])


def _join_namespaces(pid):
    """The client's overlay then holds for this fork too."""
    others = [
        os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
        for kind in ("user", "mnt", "ipc")
        if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")
    ]
    for descriptor in others:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
            sys.exit(f"the sandbox cannot be joined: {os.strerror(ctypes.get_errno())}")
        os.close(descriptor)


def _attach_at_first_import(load):
    original = builtins.__import__

    def importing(name, *arguments, **keywords):
        if name.partition(".")[0] in (*LIBRARIES, "accelerate"):
            builtins.__import__ = original
            load("_torchmedic_probe").attach()
        return original(name, *arguments, **keywords)

    builtins.__import__ = importing
