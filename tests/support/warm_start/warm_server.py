"""Imports torch once, and forks for each script that a `warm_client` hands over.

It serves from inside `sitecustomize`. A fork gives the interpreter the client's command line and
returns, so Python itself runs the script, with no frame of this file under it.

A fork starts with torch out of `sys.modules`, and runs the job's own `sitecustomize`. So the probe
attaches through its real import hook, at the script's `import torch`, and before dynamo,
transformers or Lightning are imported.
"""

import _testinternalcapi
import contextlib
import ctypes
import gc
import importlib.machinery
import importlib.util
import io
import json
import marshal
import os
import select
import signal
import socket
import sys

# Every optimizer imports dynamo. Half of that time goes to the last two, which do not import it.
PRELOADED = ("torch", "sympy", "torch.distributed.tensor")


def serve(descriptor):
    """Returns only in a fork. The server ends when its standard input does."""
    listener = socket.socket(fileno=descriptor)
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a fork's collections would otherwise copy the pages of all these objects
    running = {}  # each fork's pid and client, by its pidfd
    while True:
        clients = {client: pid for pid, client in running.values() if client.fileno() >= 0}
        ready = select.select([0, listener, *running, *clients], [], [])[0][0]
        if ready == 0:
            for pid, _client in running.values():
                _kill(pid)
            os._exit(0)
        elif ready in running:
            _send_status(*running.pop(ready))
            os.close(ready)
        elif ready in clients:  # it has been killed
            _kill(clients[ready])
            ready.close()
        else:
            client = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            if request and not (pid := os.fork()):
                for each in (listener, client, *clients):
                    each.close()
                return _take_over(marshal.loads(request), streams, [*streams, *running])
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


def _send_status(pid, client):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with client, contextlib.suppress(OSError):
        client.send(b"%d" % status)


def _take_over(request, streams, to_close):
    """Gives this fork the client's streams, namespaces, environment and command line."""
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
    script["parse_argv"] = 0  # Python 3.13 would take the script's options for its own
    _testinternalcapi.set_config({**_testinternalcapi.get_config(), **command, **script})
    if request["unbuffered"]:
        raw = io.FileIO(1, "w", closefd=False)
        sys.stdout = sys.__stdout__ = io.TextIOWrapper(raw, "utf-8", write_through=True)
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if plan := os.environ.get("TORCHMEDIC_SANDBOX_PLAN"):
        unguarded = {**json.loads(plan), "guarded": False}  # no fork can join a seccomp filter
        os.environ["TORCHMEDIC_SANDBOX_PLAN"] = json.dumps(unguarded)
    sys.meta_path.insert(0, PreloadedTorch())
    # The probe's `sitecustomize` has taken its folder off the client's path.
    sys.path[:] = dict.fromkeys([*os.environ["PYTHONPATH"].split(os.pathsep), *request["path"]])
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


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


class PreloadedTorch(importlib.machinery.SourceFileLoader):
    """Takes torch's modules out of `sys.modules`, and puts them back at `import torch`."""

    def __init__(self):
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        self._modules = {name: sys.modules.pop(name) for name in names}
        super().__init__("torch", self._modules["torch"].__file__)

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        return importlib.util.spec_from_file_location(name, self.path, loader=self)

    def create_module(self, spec):
        return self._modules["torch"]

    def exec_module(self, module):
        sys.meta_path.remove(self)
        sys.modules.update(self._modules)
